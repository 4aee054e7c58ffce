"""Load the ops that are not built in: ONNX files, and a service's stored ops."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from opserve.catalog import StoredOpInfo
from opserve.problems import CommandError
from opserve_client._onnx_files import read_onnx
from opserve_client.wire.message import Array
from opserve_kernels.dtypes import Spec
from opserve_kernels.errors import OpError
from opserve_kernels.graph.lists import usual_float
from opserve_kernels.ops import bounds
from opserve_kernels.ops.attrs import Attrs, ModelAttrs
from opserve_kernels.ops.record import Input, Op, Reference, Stored


def is_file(word: str, url: str | None) -> bool:
    """Whether a name means an ONNX file. With a service, the file must exist.

    That is because a stored op's name may end in .onnx too.
    """
    return "/" in word or (word.lower().endswith(".onnx") and (not url or Path(word).exists()))


def from_file(word: str) -> tuple[Op, dict[str, Array]]:
    """Read an ONNX file, and return its op and its weights."""
    from opserve_kernels.onnx import model_op, read_model  # only a model needs the onnx package

    try:
        definition, weights = read_model(read_onnx(Path(word).expanduser()))
    except OpError as error:
        raise CommandError(f"{word}: {error}") from None
    return model_op(word, definition), weights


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
        attrs=ModelAttrs if info.attrs else Attrs,
        lowering=_only_in_its_service,
        reference=Reference(
            description=info.summary,
            bound=bounds.one_term,
        ),
        stored=Stored(
            weights=weights,
        ),
    )


def _only_in_its_service(*_: object, **_inputs: object) -> NoReturn:
    raise OpError("a stored op runs only in its service")
