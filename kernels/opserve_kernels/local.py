"""Run one op in this process."""

import functools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from opserve_kernels.backends import open_backend, open_cpu_backend
from opserve_kernels.backends.base import Backend
from opserve_kernels.dtypes import NUMPY_DTYPES, HostArray, Shape, spec_of
from opserve_kernels.errors import OpError, quote
from opserve_kernels.graph.check import check
from opserve_kernels.graph.execute import execute
from opserve_kernels.graph.model import Graph
from opserve_kernels.ops import find_op
from opserve_kernels.record import Op

_UNTYPED = {list, tuple, int, float}


@functools.lru_cache(maxsize=16)
def _backend(name: str | None, threads: int | None) -> Backend:
    if threads is not None and threads < 1:
        raise OpError(f"threads: expected at least 1, got {threads}")
    return open_cpu_backend(threads)[0] if name is None else open_backend(name, threads=threads)


def run(
    op: str,
    inputs: Mapping[str, ArrayLike | None],
    attrs: Mapping[str, object] | None = None,
    *,
    outputs: Iterable[str] | None = None,
    backend: str | None = None,
    threads: int | None = None,
    out: Mapping[str, HostArray] | None = None,
) -> dict[str, HostArray]:
    """Run an op with no service, and return its outputs by name.

    `outputs` names those wanted, by default all. `backend` is "llvm", "numpy" or "cuda", by default
    the best for the CPU. `threads` defaults to every core. `out` gives arrays to write into.
    Raises OpError for a wrong call, and BackendError if the back end cannot run here.
    """
    record = find_op(op)
    return run_on(_backend(backend, threads), record, inputs, attrs or {}, outputs, out or {})


def run_on(
    backend: Backend,
    op: Op,
    inputs: Mapping[str, ArrayLike | None],
    attrs: Mapping[str, object],
    outputs: Iterable[str] | None,
    out: Mapping[str, HostArray],
) -> dict[str, HostArray]:
    try:
        parsed = op.parse_attrs(attrs.items())
        spellings = tuple([name for name, value in inputs.items() if value is not None])
        asked = None if outputs is None else tuple(outputs)
        graph, names, given, wanted = _resolve(op, spellings, asked, tuple(out), parsed.structure())
        arrays = _as_arrays(op, {name: inputs[spelling] for name, spelling in names.items()})
    except OpError as error:
        raise OpError(f"{op.name}: {error}") from None
    program = check(graph, [parsed], {name: spec_of(array) for name, array in arrays.items()})

    written: dict[str, HostArray] = {}
    for name, (_, dtype, shape) in program.results.items():
        if name in given:
            buffer = out[given[name]]
            _check_buffer(op, given[name], buffer, dtype, shape)
            if _can_write_directly(buffer, (*arrays.values(), *written.values())):
                written[name] = buffer
                continue
        written[name] = np.empty(shape, NUMPY_DTYPES[dtype])
    execute(program, [parsed], backend, _flat(arrays), _flat(written))
    for spelling, buffer in out.items():
        if buffer is not written[wanted[spelling]]:
            buffer[...] = written[wanted[spelling]]
    return {spelling: out.get(spelling, written[name]) for spelling, name in wanted.items()}


class _Names(NamedTuple):
    graph: Graph
    inputs: dict[str, str]  # the op's name, to the caller's
    buffers: dict[str, str]  # likewise, for the outputs in `out`
    wanted: dict[str, str]  # the caller's name for an output, to the op's


@functools.lru_cache(maxsize=256)
def _resolve(
    op: Op,
    inputs: tuple[str, ...],
    outputs: tuple[str, ...] | None,
    out: tuple[str, ...],
    structure: Hashable,
) -> _Names:
    names = op.input_names(inputs)
    given = {op.output_name(spelling): spelling for spelling in out}
    asked = [given.get(name, name) for name in op.outputs] if outputs is None else outputs
    wanted = {spelling: op.output_name(spelling) for spelling in (*asked, *out)}
    graph = Graph.of_op(op.name, names, dict.fromkeys(wanted.values()), structure)
    return _Names(graph, names, given, wanted)


def _flat(arrays: Mapping[str, HostArray]) -> dict[str, HostArray]:
    return {name: array.ravel() for name, array in arrays.items()}


def _as_arrays(op: Op, arrays: dict[str, Any]) -> dict[str, HostArray]:
    """Contiguous, aligned and in native byte order. Lists take the dtype that the op needs."""
    untyped = []
    for name, value in arrays.items():
        if type(value) in _UNTYPED:
            untyped.append(name)
        else:
            array = np.asarray(value, order="C")
            usable = array.dtype.isnative and array.flags.aligned
            arrays[name] = array if usable else array.astype(array.dtype.newbyteorder("="))
    for name in untyped:
        typed = {n: spec_of(array).dtype for n, array in arrays.items() if n not in untyped}
        arrays[name] = _from_list(name, arrays[name], op.default_dtype(name, typed))
    return arrays


def _from_list(name: str, values: Any, dtype: str) -> HostArray:
    try:
        exact = np.array(values)
        if exact.dtype.kind in "biuf":
            with np.errstate(all="ignore"):
                array = exact.astype(NUMPY_DTYPES[dtype])
            whole = array.dtype.kind in "iu"
            if (array == exact if whole else np.isfinite(array) == np.isfinite(exact)).all():
                return array
    except ValueError:
        pass
    raise OpError(f"{name}: expected an even list of {dtype} numbers, got {quote(values)}")


def _check_buffer(op: Op, name: str, buffer: HostArray, dtype: str, shape: Shape) -> None:
    if not isinstance(buffer, np.ndarray):
        got = type(buffer).__name__
    elif buffer.dtype != NUMPY_DTYPES[dtype] or buffer.shape != shape:
        got = f"{buffer.dtype} {list(buffer.shape)}"
    elif not buffer.flags.writeable:
        got = "a read-only one"
    else:
        return
    expected = f"a writable {dtype} {list(shape)} array"
    raise OpError(f"{op.name}: out[{name!r}]: expected {expected}, got {got}")


def _can_write_directly(buffer: HostArray, others: Iterable[HostArray]) -> bool:
    for other in others:
        if np.may_share_memory(buffer, other):
            return False
    flags = buffer.flags
    return flags.c_contiguous and flags.aligned
