"""What the two CPU back ends share: host memory, and matrix products through BLAS."""

import functools
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from threadpoolctl import LibController, ThreadpoolController

from opserve_kernels.backends.base import Backend
from opserve_kernels.dtypes import DTYPE_NAMES, HALVES, ITEM_BYTES, NUMPY_DTYPES, HostArray
from opserve_kernels.formula.expr import identity
from opserve_kernels.formula.kernel import Kernel, Operand, Stage
from opserve_kernels.host import private_memory, usable_memory
from opserve_kernels.steps import Matmul, Reduce

CACHE_LINE = 64
_WORTH_ALIGNING = 1 << 14


@functools.cache
def _blas_libraries() -> list[LibController]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """The setting belongs to the whole process, so it is put back afterwards."""
    changed = [(lib, lib.num_threads) for lib in _blas_libraries() if lib.num_threads != count]
    for library, _ in changed:
        library.set_num_threads(count)
    try:
        yield
    finally:
        for library, original in changed:
            library.set_num_threads(original)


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
        start = -raw.ctypes.data % CACHE_LINE
        return raw[start : start + nbytes].view(NUMPY_DTYPES[dtype])

    def upload(self, source: HostArray) -> HostArray:
        copy = self.empty(DTYPE_NAMES[source.dtype], source.size)
        copy[:] = source
        return copy

    def download(self, source: HostArray, target: HostArray) -> None:
        target[:] = source

    def reduce(self, step: Reduce, source: HostArray, out: HostArray) -> None:
        with np.errstate(all="ignore"):
            super().reduce(step, source, out)

    def matmul(self, step: Matmul, a: HostArray, b: HostArray, out: HostArray) -> None:
        if step.out.dtype in HALVES:
            wide = self.empty("float32", out.size)
            widened = (self._convert(x, self.empty("float32", x.size)) for x in (a, b))
            self._multiply(step, *widened, out=wide)
            self._convert(wide, out)
        else:
            self._multiply(step, a, b, out=out)

    def _multiply(self, step: Matmul, *operands: HostArray, out: HostArray) -> None:
        left, right = (
            array.reshape(tensor.shape).T if transposed else array.reshape(tensor.shape)
            for array, tensor, transposed in zip(operands, step.reads, step.transposed, strict=True)
        )
        with blas_threads(self.threads), np.errstate(all="ignore"):
            np.matmul(left, right, out=out.reshape(step.out.shape))

    def _convert(self, source: HostArray, target: HostArray) -> HostArray:
        operand = Operand("dense", DTYPE_NAMES[source.dtype])
        kernel = Kernel((operand,), (Stage(identity, (0,), DTYPE_NAMES[target.dtype]),), (0,))
        self.launch(kernel, source.size, [source], [target])
        return target
