"""Run one op in this process."""

import functools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from opserve_kernels.backends import open_backend, open_cpu_backend
from opserve_kernels.backends.base import Backend, Executable
from opserve_kernels.cache import Cache
from opserve_kernels.dtypes import NUMPY_DTYPES, HostArray, Shape, spec_of
from opserve_kernels.errors import OpError, quote
from opserve_kernels.execute import execute
from opserve_kernels.graph.lists import dtypes_in_op, kind_of_array
from opserve_kernels.graph.lower import lower
from opserve_kernels.graph.model import Graph
from opserve_kernels.ops.attrs import Attrs
from opserve_kernels.ops.record import Op
from opserve_kernels.ops.registry import Registry, builtin_ops

# The program that calls `run` has its own uses for memory, so only a small arena is kept for it.
KEPT_ARENA_BYTES = 64 << 20
_UNTYPED = {list, tuple, int, float}
_PLAIN = frozenset({type(None), bool, int, float, str})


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
    record = builtin_ops().find(op)
    return run_on(_backend(backend, threads), record, inputs, attrs or {}, outputs, out or {})


def run_record(
    op: Op, inputs: Mapping[str, HostArray], attrs: Mapping[str, object]
) -> dict[str, HostArray]:
    """As `run`, for an op that need not be built in."""
    return run_on(_backend(None, None), op, inputs, attrs, None, {})


def run_on(
    backend: Backend,
    op: Op,
    inputs: Mapping[str, ArrayLike | None],
    attrs: Mapping[str, object],
    outputs: Iterable[str] | None,
    out: Mapping[str, HostArray],
) -> dict[str, HostArray]:
    try:
        parsed, structure = _parsed(op, attrs)
        names = _input_names(op, tuple([n for n, value in inputs.items() if value is not None]))
        arrays = _as_arrays(op, {name: inputs[spelling] for name, spelling in names.items()})
    except OpError as error:
        raise OpError(f"{op.name}: {error}") from None
    asked = None if outputs is None else tuple(outputs)
    described = tuple([(name, array.dtype, array.shape) for name, array in arrays.items()])
    key = (backend, op, structure, described, asked, tuple(out))
    if (call := _calls.get(key)) is None:
        call = _prepare(backend, op, parsed[0], arrays, asked, tuple(out))
        _calls.put(key, call)

    written: dict[str, HostArray] = {}
    for name, result in call.executable.program.results.items():
        if name in call.buffers:
            buffer = out[call.buffers[name]]
            _check_buffer(op, call.buffers[name], buffer, result.dtype, result.shape)
            if _can_write_directly(buffer, (*arrays.values(), *written.values())):
                written[name] = buffer
                continue
        written[name] = np.empty(result.shape, NUMPY_DTYPES[result.dtype])
    try:
        execute(call.executable, parsed, _flat(arrays), _flat(written))
    finally:
        if call.executable.temporary_bytes > KEPT_ARENA_BYTES:
            backend.trim()
    for spelling, buffer in out.items():
        if buffer is not written[call.wanted[spelling]]:
            buffer[...] = written[call.wanted[spelling]]
    return {spelling: out.get(spelling, written[name]) for spelling, name in call.wanted.items()}


class _Ready(NamedTuple):
    executable: Executable
    buffers: dict[str, str]  # the op's name for each output in `out`, to the caller's
    wanted: dict[str, str]  # the caller's name for an output, to the op's


_calls: Cache[_Ready] = Cache(256)
_attrs: Cache[tuple[list[Attrs], Hashable]] = Cache(256)


def _parsed(op: Op, given: Mapping[str, object]) -> tuple[list[Attrs], Hashable]:
    """Validate attributes, with a cache: that and packing them are a quarter of a small call.

    An executable packs them again only if it is given another list object.
    """
    is_plain = _PLAIN.issuperset(map(type, given.values()))
    key = (op, repr([*given.items()])) if is_plain else None  # as values, True == 1 and -0.0 == 0
    if (parsed := _attrs.get(key)) is None:
        attrs = op.parse_attrs(given.items())
        parsed = [attrs], attrs.structure()
        if is_plain and not attrs.has_drawn_seed:
            _attrs.put(key, parsed)
    return parsed


@functools.lru_cache(maxsize=256)
def _input_names(op: Op, spellings: tuple[str, ...]) -> dict[str, str]:
    return op.input_names(spellings)


def _prepare(
    backend: Backend,
    op: Op,
    attrs: Attrs,
    arrays: Mapping[str, HostArray],
    asked: tuple[str, ...] | None,
    out: tuple[str, ...],
) -> _Ready:
    try:
        wanted = {spelling: op.output_name(spelling) for spelling in (*(asked or ()), *out)}
    except OpError as error:
        raise OpError(f"{op.name}: {error}") from None
    buffers = {wanted[spelling]: spelling for spelling in out}
    graph = Graph.of_op(op.name, arrays, dict.fromkeys(wanted.values()), attrs.structure())
    specs = {name: spec_of(array) for name, array in arrays.items()}
    program = lower(Registry([op]), graph._replace(wants_all=asked is None), [attrs], specs)
    if asked is None:
        wanted = {buffers.get(name, name): name for name in program.results} | wanted
    return _Ready(backend.compile(program), buffers, wanted)


def _flat(arrays: Mapping[str, HostArray]) -> dict[str, HostArray]:
    return {name: array.ravel() for name, array in arrays.items()}


def _as_arrays(op: Op, arrays: dict[str, Any]) -> dict[str, HostArray]:
    """Convert inputs to contiguous, aligned, native-endian arrays. Lists get the op's dtype."""
    untyped = {}
    for name, value in arrays.items():
        if type(value) in _UNTYPED:
            untyped[name] = _exact(value)
        else:
            if type(value) is not np.ndarray:
                _refuse_lookalikes(name, value)
            array = np.asarray(value, order="C")
            usable = array.dtype.isnative and array.flags.aligned
            arrays[name] = array if usable else array.astype(array.dtype.newbyteorder("="))
    if untyped:
        typed = {n: spec_of(array).dtype for n, array in arrays.items() if n not in untyped}
        kinds = {name: kind_of_array(exact) for name, exact in untyped.items()}
        for name, dtype in dtypes_in_op(op, kinds, typed).items():
            arrays[name] = _from_list(name, arrays[name], untyped[name], dtype)
    return arrays


def _refuse_lookalikes(name: str, value: object) -> None:
    """Refuse objects that are not tensors, but that NumPy would silently convert."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.getmask(value).any():
        raise OpError(f"{name}: the array has masked elements; give them a value with .filled()")
    if type(value).__module__ == "opserve_client._methods":
        raise OpError(f"{name}: expected one tensor, got an op's outputs; pick one")


def _exact(values: Any) -> HostArray:
    try:
        return np.array(values)
    except ValueError:
        return np.array(None)


def _from_list(name: str, values: Any, exact: HostArray, dtype: str) -> HostArray:
    if exact.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            array = exact.astype(NUMPY_DTYPES[dtype])
        whole = array.dtype.kind in "biu"
        if (array == exact if whole else np.isfinite(array) == np.isfinite(exact)).all():
            return array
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
