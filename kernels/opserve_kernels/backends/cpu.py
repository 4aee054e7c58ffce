"""What the two CPU back ends share: host memory, and matrix products through BLAS."""

import functools
import operator
import platform

import numpy as np

from opserve_kernels.backends import blas
from opserve_kernels.backends.base import Backend
from opserve_kernels.dtypes import (
    DTYPE_NAMES,
    HALVES,
    ITEM_BYTES,
    NUMPY_DTYPES,
    HostArray,
    address_of,
)
from opserve_kernels.formula.expr import identity
from opserve_kernels.formula.kernel import Kernel, Operand, Stage, broadcast_layout
from opserve_kernels.host import private_memory, usable_memory
from opserve_kernels.steps import Matmul, Reduce

CACHE_LINE = 64
_WORTH_ALIGNING = 1 << 14
THIN = 32  # with no more rows or columns than this, a product's time goes to reading its operand


@functools.cache
def _conversion(source: str, target: str) -> Kernel:
    return Kernel((Operand("dense", source),), (Stage(identity, (0,), target),), (0,))


class CpuBackend(Backend):
    device = "cpu"
    on_host = True

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.memory_bytes = usable_memory()
        self.description = f"{platform.machine()}, {threads} thread{'s' * (threads > 1)}"

    def used_bytes(self) -> int:
        return private_memory()

    def empty(self, dtype: str, size: int) -> HostArray:
        nbytes = size * ITEM_BYTES[dtype]
        if nbytes < _WORTH_ALIGNING:
            return np.empty(size, NUMPY_DTYPES[dtype])
        raw = np.empty(nbytes + CACHE_LINE, np.uint8)
        return np.ndarray(size, NUMPY_DTYPES[dtype], raw, -address_of(raw) % CACHE_LINE)

    def upload(self, source: HostArray) -> HostArray:
        copy = self.empty(DTYPE_NAMES[source.dtype], source.size)
        copy[:] = source
        return copy

    def download(self, source: HostArray, target: HostArray) -> None:
        target[:] = source

    def reduce(self, step: Reduce, source: HostArray, out: HostArray) -> None:
        shaped, target = source.reshape(step.reads[0].shape), out.reshape(step.out.shape)
        with np.errstate(all="ignore"):
            if step.reduction == "sum":
                shaped.sum(axis=step.axes, dtype=np.float64, keepdims=True, out=target)
            elif step.reduction == "max":
                shaped.max(axis=step.axes, keepdims=True, out=target)
            else:
                shaped.argmax(axis=step.axes[0], keepdims=True, out=target)

    def matmul(self, step: Matmul, a: HostArray, b: HostArray, out: HostArray) -> None:
        if step.inner == 1:
            self._outer_product(a, b, out)
            return
        left, right = (
            array.reshape(tensor.shape).T if transposed else array.reshape(tensor.shape)
            for array, tensor, transposed in zip((a, b), step.reads, step.transposed, strict=True)
        )
        if step.out.dtype in HALVES:
            wide = self.empty("float32", out.size)
            self._multiply_halves(left, right, wide.reshape(step.out.shape))
            self._convert(wide, out)
        else:
            blas.multiply(left, right, out.reshape(step.out.shape), self.threads)

    def _outer_product(self, column: HostArray, row: HostArray, out: HostArray) -> None:
        """NumPy does this shape without BLAS, and slowly."""
        shape, dtype = (column.size, row.size), DTYPE_NAMES[out.dtype]
        layouts = [broadcast_layout(own, shape) for own in ((column.size, 1), (1, row.size))]
        operands = tuple(Operand("broadcast", dtype, len(layout)) for layout in layouts)
        kernel = Kernel(operands, (Stage(operator.mul, (0, 1), dtype),), (0,))
        self.launch(kernel, out.size, list(zip((column, row), layouts, strict=True)), [out])

    def _multiply_halves(self, left: HostArray, right: HostArray, out: HostArray) -> None:
        if right.size > left.size and len(out) <= THIN:
            left, right, out = right.T, left.T, out.T
        if out.shape[1] <= THIN and left.size > blas.PANEL_ELEMENTS:
            by_rows = left.flags.c_contiguous
            self._multiply_thin(left if by_rows else left.T, self._widen(right), out, by_rows)
        else:
            blas.multiply(self._widen(left), self._widen(right), out, self.threads)

    def _multiply_thin(
        self, narrow: HostArray, wide: HostArray, out: HostArray, by_rows: bool
    ) -> None:
        blas.multiply_by_panels(narrow, wide, out, self._convert, self.threads, by_rows=by_rows)

    def _widen(self, matrix: HostArray) -> HostArray:
        if not matrix.flags.c_contiguous:
            return self._widen(matrix.T).T
        return self._convert(matrix, self.empty("float32", matrix.size)).reshape(matrix.shape)

    def _convert(self, source: HostArray, target: HostArray) -> HostArray:
        kernel = _conversion(DTYPE_NAMES[source.dtype], DTYPE_NAMES[target.dtype])
        self.launch(kernel, source.size, [source.reshape(-1)], [target.reshape(-1)])
        return target
