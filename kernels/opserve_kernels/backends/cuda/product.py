"""Turn a product of strided views into calls of cuBLAS, and copies of what it cannot address."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opserve_kernels.backends.cuda.arguments import MemoryMap
from opserve_kernels.backends.cuda.device import Gemm, Matrices
from opserve_kernels.backends.cuda.launches import Launch, pass_launch
from opserve_kernels.compiler.memory import Place
from opserve_kernels.compiler.tasks import Access, Pass
from opserve_kernels.dtypes import ITEM_BYTES
from opserve_kernels.errors import OpError
from opserve_kernels.ir.formula.kernel import conversion
from opserve_kernels.ir.steps import Product
from opserve_kernels.ir.tensor import Tensor

BLAS_LIMIT = 2**31  # its sizes are 32-bit


class BatchAxis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # in a, b and c


class Gemms(NamedTuple):
    """A series of cuBLAS calls. Each covers one batch axis, and is repeated along the others."""

    call: Gemm  # without its addresses
    places: list[Place]  # of a, b and c
    loops: list[BatchAxis]

    def calls(self, addresses: Sequence[int]) -> Iterator[Gemm]:
        call, itemsize = self.call, ITEM_BYTES[self.call.dtype]
        for indices in itertools.product(*(range(axis.size) for axis in self.loops)):
            starts = [addresses[slot] + offset for slot, offset in self.places]
            for index, axis in zip(indices, self.loops, strict=True):
                for number, stride in enumerate(axis.strides):
                    starts[number] += index * stride * itemsize
            pairs = zip((call.a, call.b, call.c), starts, strict=True)
            a, b, c = (matrices._replace(address=start) for matrices, start in pairs)
            yield call._replace(a=a, b=b, c=c)


def _transposed(tensor: Tensor) -> Tensor:
    shape, strides = ((*axes[:-2], axes[-1], axes[-2]) for axes in (tensor.shape, tensor.strides))
    return tensor._replace(shape=shape, strides=strides)


def _leading_size(tensor: Tensor) -> int | None:
    """The step from column to column, if the matrices are column-major as BLAS wants them."""
    (rows, columns), (down, across) = tensor.shape[-2:], tensor.strides[-2:]
    leading = across if columns > 1 else rows
    return leading if (rows == 1 or down == 1) and rows <= leading < BLAS_LIMIT else None


def _fits(tensor: Tensor) -> bool:
    is_matrix = _leading_size(tensor) or _leading_size(_transposed(tensor))
    return bool(is_matrix) and all(stride >= 0 for stride in tensor.strides[:-2])


def _matrices(tensor: Tensor, stride: int) -> Matrices:
    leading = _leading_size(tensor)
    return Matrices(0, not leading, leading or _leading_size(_transposed(tensor)) or 0, stride)


def _batch_axes(tensors: Sequence[Tensor]) -> list[BatchAxis]:
    """The batch axes, with neighbours merged where every tensor's strides allow it."""
    axes: list[BatchAxis] = []
    for number in reversed(range(tensors[0].rank - 2)):
        size, strides = tensors[0].shape[number], tuple(t.strides[number] for t in tensors)
        if axes and strides == tuple(stride * axes[-1].size for stride in axes[-1].strides):
            axes[-1] = axes[-1]._replace(size=axes[-1].size * size)
        elif size > 1:
            axes.append(BatchAxis(size, strides))
    return axes


def _gemms(a: Tensor, b: Tensor, c: Tensor, memory: MemoryMap) -> Gemms:
    if not _leading_size(c):  # a row-major matrix is its transpose in column-major: cᵀ = bᵀ·aᵀ
        a, b, c = _transposed(b), _transposed(a), _transposed(c)
    *loops, batch = sorted(_batch_axes([a, b, c])) or [BatchAxis(1, (0, 0, 0))]
    if batch.size >= BLAS_LIMIT:
        raise OpError(f"expected fewer than 2³¹ matrices in a product on a GPU, got {batch.size}")
    (m, n), k = c.shape[-2:], a.shape[-1]
    left, right, result = map(_matrices, (a, b, c), batch.strides)
    call = Gemm(c.dtype, m, n, k, batch.size, left, right, result)
    return Gemms(call, [memory.place(t.storage, t.offset) for t in (a, b, c)], loops)


def _copy(source: Tensor, target: Tensor, memory: MemoryMap) -> Launch:
    kernel = conversion(source.dtype, target.dtype)
    return pass_launch(
        Pass(kernel, source.size, (Access.of(source),), (Access.of(target),)), memory
    )


def product_commands(task: Product, memory: MemoryMap) -> Iterator[Launch | Gemms]:
    out, (a, b), format = task
    if max(*a.shape[-2:], b.shape[-1]) >= BLAS_LIMIT:
        sizes = f"{a.shape[-2]}, {a.shape[-1]} and {b.shape[-1]}"
        raise OpError(f"expected matrix sizes below 2³¹ on a GPU, got {sizes}")
    factors = []
    for factor in (a, b):
        if factor.dtype == format.result and _fits(factor):  # cuBLAS takes one dtype for all three
            factors.append(factor)
            continue
        # One that is only widened keeps its order, and so gets the same kernel and the same bits.
        is_turned = _fits(factor) and not _leading_size(_transposed(factor))
        source = _transposed(factor) if is_turned else factor
        # A matrix that the batch repeats is copied only once.
        batch = zip(source.shape[:-2], source.strides, strict=False)
        distinct = (*(size if stride else 1 for size, stride in batch), *source.shape[-2:])
        copy = memory.scratch(format.result, distinct)
        yield _copy(source._replace(shape=distinct, size=copy.size), copy, memory)
        copy = copy._replace(shape=source.shape, strides=copy.strides_for(source.shape))
        factors.append(_transposed(copy) if is_turned else copy)
    result = out if _fits(out) else memory.scratch(out.dtype, out.shape)
    yield _gemms(factors[0], factors[1], result, memory)
    if result is not out:
        yield _copy(result, out, memory)
