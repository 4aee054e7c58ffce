"""Run each task of a plan on NumPy views of its memory."""

import functools
import itertools
import operator
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from opserve_kernels.backends.base import Commit, Executable, value_of
from opserve_kernels.backends.cpu import CpuBackend
from opserve_kernels.backends.numpy.passes import run_pass
from opserve_kernels.compiler.program import Program
from opserve_kernels.compiler.tasks import Access, Pass, Task, raise_if_failed
from opserve_kernels.dtypes import NUMPY_DTYPES, HostArray, Shape, working_dtype
from opserve_kernels.ir.formula.kernel import stored_dtype
from opserve_kernels.ir.steps import Check, Gather, Product, Scatter, TopK
from opserve_kernels.ir.tensor import Storage, Tensor
from opserve_kernels.ops.attrs import Attrs

# A product is done in squares of this side, which bounds its temporaries and the time between
# pauses. Smaller matrices go several at a time.
SIDE = 512
TERMS = 4096  # a longer inner axis is taken in parts, since the operands may have to be copied

Cell = tuple[tuple[slice, ...], slice, slice]  # some matrices, and some of their rows and columns


def _cells(shape: Shape, terms: int) -> Iterator[Cell]:
    *batch, rows, columns = shape
    room, steps = max(1, SIDE**2 // max(rows * columns, rows * terms, terms * columns)), [SIDE] * 2
    for size in reversed(batch):
        steps.insert(0, min(size, room))
        room = max(1, room // size)
    spans = (
        [slice(start, start + step) for start in range(0, size, step)]
        for size, step in zip(shape, steps, strict=True)
    )
    return ((cell[:-2], cell[-2], cell[-1]) for cell in itertools.product(*spans))


def _multiply(a: HostArray, b: HostArray, out: HostArray, threads: int) -> Iterator[None]:
    working, cells = working_dtype(out.dtype.name), _cells(out.shape, a.shape[-1])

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


class NumpyExecutable(Executable):
    backend: "NumpyBackend"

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
            for task in self.plan.tasks:
                for _ in itertools.chain([None], self._run(task, attrs, slots)):
                    if pause[0]:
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
            case Product(out, (a, b)):
                yield from _multiply(
                    of_tensor(a), of_tensor(b), of_tensor(out), self.backend.threads
                )
            case Gather(out, (source, index)):
                of_tensor(out)[...] = of_tensor(source)[_places(of_tensor(index), source.shape[1])]
            case Scatter(out, (updates, index)):
                (sums := of_tensor(out))[...] = 0
                with np.errstate(all="ignore"):
                    np.add.at(sums, _places(of_tensor(index), out.shape[1]), of_tensor(updates))
            case TopK(out, (keys,)):
                of_tensor(out)[...] = np.argsort(~of_tensor(keys), kind="stable")[:, : out.shape[1]]
            case Check(_, (place, value)):
                raise_if_failed(task, of_tensor(place).item(), of_tensor(value).item())


class NumpyBackend(CpuBackend):
    name = "numpy"

    def compile(self, program: Program) -> Executable:
        return NumpyExecutable(self, program)
