"""Run each task of a plan on NumPy views of its memory."""

import functools
import itertools
import operator
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from opserve_kernels.backends.base import Commit, Executable, value_of
from opserve_kernels.backends.cpu import CpuBackend, release_pages
from opserve_kernels.backends.numpy.attend import run_attend
from opserve_kernels.backends.numpy.passes import BLOCK, run_pass
from opserve_kernels.compiler.program import Program
from opserve_kernels.compiler.tasks import Access, Pass, Task, raise_if_failed
from opserve_kernels.dtypes import ITEM_BYTES, NUMPY_DTYPES, HostArray, Shape
from opserve_kernels.ir.attending import QUERY_BLOCK
from opserve_kernels.ir.formula.kernel import stored_dtype
from opserve_kernels.ir.steps import Attend, Check, Gather, Product, Scatter, TopK, WriteRows
from opserve_kernels.ir.tensor import Storage, Tensor
from opserve_kernels.ops.attrs import Attrs

# A product is done in squares of this side, which bounds its temporaries and the time between
# pauses. Smaller matrices go several at a time.
SIDE = 512
TERMS = 3072  # a longer inner axis is taken in parts, since the operands may have to be copied
INDEXED_AT_ONCE = 1 << 18  # elements. NumPy makes several 64-bit temporaries for each.

Cell = tuple[tuple[slice, ...], slice, slice]  # some matrices, and some of their rows and columns


def _boxes(shape: Shape, room: int, last_steps: Shape = ()) -> Iterator[tuple[slice, ...]]:
    """Parts of a tensor in row-major order, with at most `room` places on the other axes."""
    steps = list(last_steps)
    for size in reversed(shape[: len(shape) - len(steps)]):
        steps.insert(0, max(1, min(size, room)))
        room //= size
    spans = (
        [slice(start, start + step) for start in range(0, size, step)]
        for size, step in zip(shape, steps, strict=True)
    )
    return itertools.product(*spans)


def _cells(shape: Shape, terms: int) -> Iterator[Cell]:
    rows, columns = shape[-2:]
    room = SIDE**2 // max(rows * columns, rows * terms, terms * columns)
    return ((box[:-2], box[-2], box[-1]) for box in _boxes(shape, room, (SIDE, SIDE)))


def _multiply(
    a: HostArray, b: HostArray, out: HostArray, working: str, threads: int
) -> Iterator[None]:
    cells = _cells(out.shape, a.shape[-1])

    def multiply_cell(cell: Cell) -> None:
        batch, rows, columns = cell
        left, right = a[batch][..., rows, :], b[batch][..., columns]
        length = max(TERMS, SIDE**2 // max(left.shape[-2], right.shape[-1]))
        products = (
            np.asarray(left[..., first : first + length], working)
            @ np.asarray(right[..., first : first + length, :], working)
            for first in range(0, left.shape[-1], length)
        )
        with np.errstate(all="ignore"):
            out[*batch, rows, columns] = functools.reduce(operator.iadd, products)

    with ThreadPoolExecutor(threads) as pool:
        while some := list(itertools.islice(cells, threads)):
            others = pool.map(multiply_cell, some[1:])
            multiply_cell(some[0])
            list(others)
            yield


def _places(index: HostArray, count: int) -> tuple[HostArray, ...]:
    """The NumPy index for a `Gather`, from a source whose middle axis has size `count`."""
    outer, _, inner = (np.arange(size) for size in index.shape)
    wrapped = np.where(index < 0, index + np.int64(count), index)
    return outer.reshape(-1, 1, 1), wrapped.clip(0, count - 1), inner


def _write_rows(
    out: HostArray, table: HostArray, rows: HostArray, index: HostArray
) -> Iterator[None]:
    for box in () if np.may_share_memory(out, table) else _boxes(out.shape, INDEXED_AT_ONCE):
        out[box] = table[box]
        yield
    for outer, some, inner in _boxes(rows.shape, INDEXED_AT_ONCE):
        # NumPy does not promise which of two equal indices is written last.
        places, from_end = np.unique(index[0, some, 0][::-1], return_index=True)
        is_inside = (places >= 0) & (places < out.shape[1])
        chosen = rows[outer, some, inner][:, ~from_end[is_inside]]
        out[outer, places[is_inside], inner] = chosen
        yield


def _temporary_bytes(task: Task) -> int:
    """About the most that NumPy allocates for a task, on each thread."""
    match task:
        case Pass():
            return 64 * 8 * min(task.size, BLOCK)
        case Product(out, operands, format):
            copied = sum(min(operand.size, SIDE * TERMS) for operand in operands)
            return (copied + 2 * min(out.size, SIDE**2)) * ITEM_BYTES[format.sum]
        case Attend(attention=attention):  # a dozen 64-bit arrays of scores, and keys and values
            scores = 12 * min(QUERY_BLOCK, attention.query.shape[1])
            sizes = attention.key.shape[3] + attention.value.shape[3]
            return 8 * attention.sequences.longest * (scores + 3 * sizes)
        case TopK(_, (keys,)):  # a row is sorted whole
            return 24 * min(keys.size, max(keys.shape[1], INDEXED_AT_ONCE))
        case Gather(_, (_, index)) | Scatter(_, (_, index)) | WriteRows(_, (_, _, index)):
            return 40 * min(index.size, INDEXED_AT_ONCE)
    return 0


class NumpyExecutable(Executable):
    backend: "NumpyBackend"

    def __init__(self, backend: "NumpyBackend", program: Program) -> None:
        super().__init__(backend, program)
        self.scratch_bytes = max(map(_temporary_bytes, self.plan.tasks), default=0)
        if any(isinstance(task, Product) for task in self.plan.tasks):
            self.threads = backend.threads

    def run(
        self,
        attrs: Sequence[Attrs],
        arrays: Sequence[HostArray],
        pause: HostArray,
        *,
        by_task: bool = False,
        commit: Commit = None,
    ) -> Generator[bool]:
        arena = self.backend.take_arena(self.plan.arena_bytes)
        slots = [arena, *(array.view(np.uint8) for array in arrays)]
        try:
            for number, task in enumerate(self.plan.tasks):
                if commit and number == self.plan.first_update and not commit():
                    return
                for _ in itertools.chain([None], self._run(task, attrs, slots)):
                    if pause[0]:
                        release_pages(arena[self.plan.arena_bytes :])
                        yield False
                if by_task:
                    yield True
        finally:
            self.backend.give_back(arena)

    def _run(self, task: Task, attrs: Sequence[Attrs], slots: list[HostArray]) -> Iterator[None]:
        def view(storage: Storage, offset: int, shape: Shape, strides: Shape) -> HostArray:
            slot, start = self.plan.places[storage]
            dtype = NUMPY_DTYPES[stored_dtype(storage.dtype)]
            in_bytes = [stride * dtype.itemsize for stride in strides]
            return np.ndarray(shape, dtype, slots[slot], start + offset * dtype.itemsize, in_bytes)

        def of_access(access: Access) -> HostArray:
            shape, strides = zip(*access.layout[::-1] or [(1, 1)], strict=True)
            return view(access.storage, access.offset, shape, strides)

        def of_tensor(tensor: Tensor) -> HostArray:
            return view(tensor.storage, tensor.offset, tensor.shape, tensor.strides)

        match task:
            case Pass():
                given = [
                    of_access(o) if isinstance(o, Access) else value_of(o, attrs)
                    for o in task.operands
                ]
                totals = [view(total, 0, (total.size,), (1,)) for total in task.totals]
                yield from run_pass(task, given, list(map(of_access, task.results)), totals)
            case Product(out, (a, b), format):
                arrays = of_tensor(a), of_tensor(b), of_tensor(out)
                yield from _multiply(*arrays, format.sum, self.threads)
            case Attend():
                yield from run_attend(task, of_tensor, attrs)
            case Gather(out, (source, index)):
                for box in _boxes(out.shape, INDEXED_AT_ONCE):
                    table = of_tensor(source)[box[0], :, box[2]]
                    of_tensor(out)[box] = table[_places(of_tensor(index)[box], source.shape[1])]
                    yield
            case Scatter(out, (updates, index)):
                (sums := of_tensor(out))[...] = 0
                for box in _boxes(updates.shape, INDEXED_AT_ONCE):
                    table, added = sums[box[0], :, box[2]], of_tensor(updates)[box]
                    with np.errstate(all="ignore"):
                        np.add.at(table, _places(of_tensor(index)[box], out.shape[1]), added)
                    yield
            case WriteRows(out, reads):
                yield from _write_rows(of_tensor(out), *map(of_tensor, reads))
            case TopK(out, (keys,)):
                for rows in _boxes(keys.shape[:1], INDEXED_AT_ONCE // keys.shape[1]):
                    turned, k = ~of_tensor(keys)[rows], out.shape[1]
                    of_tensor(out)[rows] = np.argsort(turned, kind="stable")[:, :k]
                    yield
            case Check(_, (place, value)):
                raise_if_failed(task, of_tensor(place).item(), of_tensor(value).item())


class NumpyBackend(CpuBackend):
    name = "numpy"

    def compile(self, program: Program) -> Executable:
        return NumpyExecutable(self, program)
