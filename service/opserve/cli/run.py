"""Run an op on files or lists: through --url or OPSERVE_URL if given, else in this process.

examples:
  opserve run gelu x=[-1,0,2]
  opserve run gelu x=in.npy approximate=true -o out.npy
  opserve run dropout x=table.parquet:embedding p=0.1 -o kept.npz
  opserve run dropout_grad kept.npz out_grad=g.npy p=0.1
  opserve run model.onnx x=in.npy       # always in this process
  opserve run sentence-transformers/all-MiniLM-L6-v2 text="a cat" text="a dog"
  opserve run ./my-model text=reviews.parquet:body truncate=true -o vectors.parquet
"""

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opserve.cli import files, models, operands, plugin_flag, remote, texts
from opserve.cli.operands import Operands
from opserve.problems import CommandError
from opserve.schema.envelopes import OpFields
from opserve_client.wire.message import FLOATS, Array
from opserve_kernels.backends import open_backend, open_cpu_backend
from opserve_kernels.backends.base import Backend
from opserve_kernels.errors import quote
from opserve_kernels.local import run_on
from opserve_kernels.ops.registry import builtin_ops

_SHOWN_WHOLE = 64  # elements


class _Computed(NamedTuple):
    outputs: dict[str, Array]
    device: str
    backend: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    operands.add_arguments(parser, ", an ONNX file, a Hugging Face folder or a hub id")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="write here, and print no summary"
    )
    parser.add_argument("--outputs", metavar="A,B", help="the outputs wanted (default: all)")
    remote.add_url_flag(parser, "none")
    parser.add_argument(
        "--device", default="auto", help="cpu, cuda or cuda:N (default: a service's choice, or cpu)"
    )


def _open(device: str) -> tuple[Backend, str]:
    kind, _, number = device.partition(":")
    if kind == "cuda":
        gpu = int(number or 0)
        return open_backend("cuda", gpu=gpu), f"cuda:{gpu}"
    return open_cpu_backend()[0], "cpu"


def _run_here(call: Operands, wanted: list[str], device: str) -> _Computed:
    backend, device = _open(device)
    outputs = run_on(backend, call.op, call.inputs, call.attrs.as_used(), wanted, {})
    return _Computed(outputs, device, backend.name)


def _run_there(call: Operands, wanted: list[str], device: str, url: str) -> _Computed:
    with remote.connect(url) as client:
        attrs = call.attrs.as_used()
        reply = client.call(call.op.name, call.inputs, attrs, outputs=wanted, device=device)
    return _Computed(reply.outputs, reply.device, reply.backend)


def _run_texts(
    found: models.Loaded, words: texts.TextWords, wanted: list[str], device: str, url: str | None
) -> tuple[_Computed, list[int]]:
    """Also returns the rows that were cut."""
    if wanted != list(found.op.stored.default_outputs):
        raise CommandError(
            f"--outputs: with text there is only {found.op.stored.default_outputs[0]}"
        )
    if url:
        options = words.fields.model_dump(include={"truncate", "prompt_name"})
        with remote.connect(url) as client:
            reply = client.call(found.op.name, words.inputs, device=device, **options)
        return _Computed(reply.outputs, reply.device, reply.backend), list(reply.truncated)
    assert found.text is not None
    backend, device = _open(device)

    def run_pack(inputs: Mapping[str, Array]) -> Array:
        return run_on(backend, found.op, {**found.weights, **inputs}, {}, wanted, {})[wanted[0]]

    values, truncated = texts.run_here(*found.text, words, run_pack)
    return _Computed({wanted[0]: values}, device, backend.name), truncated


def _summary(name: str, array: Array) -> str:
    heading = f"{name}: {array.dtype} {list(array.shape)}"
    if array.size > _SHOWN_WHOLE:
        with np.errstate(all="ignore"):
            finite = array[np.isfinite(array)]
            if finite.size:
                low, high = float(finite.min()), float(finite.max())
                heading += f"  min {low:.6g}  mean {finite.mean(dtype=float):.6g}  max {high:.6g}"
        if finite.size < array.size:
            heading += f"  ({array.size - finite.size} NaN or infinite)"
    # A NumPy scalar prints the fewest digits that tell it from its neighbours.
    formatter: Any = {"all": str} if array.dtype.name in FLOATS else None
    values = np.array2string(
        array, max_line_width=100, separator=", ", threshold=_SHOWN_WHOLE, formatter=formatter
    )
    return f"{heading}\n{values}"


def _find(arguments: argparse.Namespace) -> tuple[models.Loaded, str | None]:
    """The op, and the service that runs it."""
    name, url, known = arguments.op, remote.url_in(arguments), plugin_flag.known_ops(arguments)
    if models.is_file(name, url):
        if arguments.url:
            raise CommandError(f"{name}: a service runs a file only once `opserve put` stores it")
        return models.from_file(name), None
    if url and name not in known:
        with remote.connect(url) as client:
            return models.Loaded(models.from_description(name, client.describe(name))), url
    if name not in builtin_ops() and not arguments.url:  # OPSERVE_URL's service may lack a plug-in
        url = None
    return models.Loaded(models.find(name, known)), url


def _show(result: _Computed, attrs: Mapping[str, Any], path: Path | None) -> None:
    if path:
        facts = {"attrs": attrs, "device": result.device, "backend": result.backend}
        files.write(path, result.outputs, facts)
    else:
        print(*(_summary(name, array) for name, array in result.outputs.items()), sep="\n")


def run(arguments: argparse.Namespace) -> int:
    fields = OpFields.parse([("device", arguments.device), ("outputs", arguments.outputs)])
    found, url = _find(arguments)
    op, weights, _ = found
    if op.stored.default_outputs and (words := texts.read(arguments.operands)):
        wanted = fields.outputs or list(op.stored.default_outputs)
        if arguments.output:
            files.check_can_write(arguments.output, wanted)
        result, truncated = _run_texts(found, words, wanted, fields.device, url)
        _show(result, {}, arguments.output)
        if truncated:
            print(
                f"{len(truncated)} of the texts were cut: rows {quote(truncated)}", file=sys.stderr
            )
        return 0
    call = operands.read(op, arguments)
    wanted = list(dict.fromkeys(fields.outputs or call.outputs))
    if arguments.output:
        files.check_can_write(arguments.output, wanted)
    if url:
        result = _run_there(call, wanted, fields.device, url)
    else:
        result = _run_here(call._replace(inputs={**weights, **call.inputs}), wanted, fields.device)
    attrs = call.attrs.as_used()
    _show(result, attrs, arguments.output)
    if call.drew_seed:
        print(f"seed={attrs['seed']} repeats this run", file=sys.stderr)
    return 0
