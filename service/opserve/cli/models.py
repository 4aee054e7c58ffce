"""Load the ops that are not built in: ONNX files, Hugging Face folders, and stored ops."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from opserve.catalog import StoredOpInfo
from opserve.problems import CommandError
from opserve.state.versions import map_text_weights, read_text_model
from opserve_client._folders import locate, model_files
from opserve_client._onnx_files import read_onnx
from opserve_client.wire.message import Array
from opserve_kernels.dtypes import Spec
from opserve_kernels.errors import OpError
from opserve_kernels.graph.lists import usual_float
from opserve_kernels.models import TextModel
from opserve_kernels.models.model import TextAttrs
from opserve_kernels.ops import bounds
from opserve_kernels.ops.attrs import Attrs, ModelAttrs
from opserve_kernels.ops.record import Input, Op, Reference, Stored
from opserve_kernels.ops.registry import Registry


def is_file(word: str, url: str | None) -> bool:
    """Whether a name means an ONNX file, a folder or a hub id.

    With a service, a file must exist and a folder needs a slash, or it may be a stored op's name.
    """
    if word.lower().endswith(".onnx") and (not url or Path(word).exists()):
        return True
    return "/" in word or (not url and Path(word, "config.json").exists())


def find(name: str, known: Registry) -> Op:
    try:
        return known.find(name)
    except OpError as error:
        raise CommandError(f"{error}. A stored op needs --url") from None


class Loaded(NamedTuple):
    op: Op
    weights: Mapping[str, Array] = {}  # that it must be given
    text: tuple[Path, TextModel] | None = None


def from_file(word: str) -> Loaded:
    try:
        if (path := locate(word)).is_dir():
            return _from_folder(word, path)
        from opserve_kernels.onnx import model_op, read_model  # only this needs the onnx package

        definition, weights = read_model(read_onnx(path))
    except OpError as error:
        raise CommandError(f"{word}: {error}") from None
    return Loaded(model_op(word, definition), weights)


def _from_folder(word: str, folder: Path) -> Loaded:
    model_files(folder)  # which refuses pickles and Git LFS pointers
    try:
        model, flat = read_text_model(word, folder), map_text_weights(folder)
    except ValueError as error:
        raise CommandError(f"{word}: {error}") from None
    shapes = model.op.stored.weights.items()
    weights = {name: np.require(flat[name], None, "A").reshape(spec.shape) for name, spec in shapes}
    return Loaded(model.op, weights, (folder, model))


def from_description(spelling: str, description: Mapping[str, Any]) -> Op:
    """Build enough of an op from the service's description to parse a call to it."""
    if "version" not in description:
        raise CommandError(f"{spelling}: the service has this op from a plug-in; add its --plugin")
    info = StoredOpInfo.model_validate(description)
    weights = {name: Spec(w.dtype, tuple(w.shape)) for name, w in info.weights.items()}
    inputs, shared = {}, usual_float(weights.values())
    for given in info.inputs:
        dtype = weights[given.name].dtype if given.name in weights else shared
        list_dtype = dtype if dtype in given.dtypes else None
        inputs[given.name] = Input(tuple(given.dtypes), given.optional, list_dtype)
    return Op(
        name=spelling,
        inputs=inputs,
        outputs=tuple(info.outputs),
        attrs=TextAttrs if info.text else ModelAttrs if info.attrs else Attrs,
        lowering=_only_in_its_service,
        reference=Reference(
            description=info.summary,
            bound=bounds.one_term,
        ),
        stored=Stored(
            weights=weights,
            default_outputs=tuple(info.outputs[:1]) if info.text else (),
        ),
    )


def _only_in_its_service(*_: object, **_inputs: object) -> NoReturn:
    raise OpError("a stored op runs only in its service")
