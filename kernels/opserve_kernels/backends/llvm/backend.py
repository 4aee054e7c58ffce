"""Launch compiled kernels on threads. Native calls release the GIL."""

import ctypes
import functools
import math
import struct
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from opserve_kernels.backends.base import CACHED_KERNELS
from opserve_kernels.backends.cpu import CpuBackend
from opserve_kernels.backends.llvm import driver
from opserve_kernels.backends.llvm.jit import Compiled, host_cpu
from opserve_kernels.backends.llvm.render import render
from opserve_kernels.backends.team import TEAM
from opserve_kernels.dtypes import FLOATS, HostArray
from opserve_kernels.formula.kernel import Kernel, trace

# A result this large would leave the cache before it is read, so its lines need not be fetched to
# be overwritten. That saves a third of a simple kernel's memory traffic.
UNCACHED_BYTES = 8 << 20
SHARE = 32 * driver.TILE  # the elements that a thread claims at a time
ELEMENTS_PER_THREAD = 1 << 17  # below this, waking a thread costs more than it saves


@functools.cache
def _driver() -> tuple[Compiled, Callable[[int], None]]:
    compiled = Compiled(driver.driver_source(), "drive")
    return compiled, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiled.address)


@functools.lru_cache(maxsize=CACHED_KERNELS)
def compile_kernel(kernel: Kernel, bypass_cache: bool) -> Compiled:
    return Compiled(render(kernel, bypass_cache), "kernel")


def _is_limited_by_memory(kernel: Kernel) -> bool:
    """Heavier kernels gain nothing from bypassing the cache, and two results at once lose much."""
    has_draws = any(operand.kind == "draws" for operand in kernel.operands)
    return len(kernel.results) == 1 and not has_draws and len(trace(kernel).instructions) <= 16


def _words(values: Sequence[int]) -> "tuple[array[int], int]":
    words = array("Q", values)
    return words, words.buffer_info()[0]


class LlvmBackend(CpuBackend):
    name = "llvm"

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        # Threads that start together may each compile one, and the cache keeps only the first.
        self._driver_code, self._drive = _driver()
        self.description = f"{host_cpu()} {self.description}"

    def launch(
        self, kernel: Kernel, size: int, arguments: Sequence[Any], results: Sequence[HostArray]
    ) -> None:
        arrays: list[int] = []  # driver.ll's %Array records
        scalars: list[int] = []
        layouts = []  # held until the kernel has run
        for (kind, dtype, rank), argument in zip(kernel.operands, arguments, strict=True):
            if kind == "dense":
                arrays += (driver.READ, argument.itemsize, argument.ctypes.data, 0)
            elif kind == "scalar":
                scalars += struct.unpack(
                    "Q", struct.pack("d" if dtype in FLOATS else "q", argument)
                )
            elif kind == "draws":
                scalars += (argument.seed, argument.offset | argument.stream << 32)
            elif kind == "broadcast":
                source, axes = argument
                period = math.prod(size for size, _ in axes)
                layouts.append(_words([period, rank, *(n for axis in axes for n in axis)]))
                arrays += (driver.BROADCAST, source.itemsize, source.ctypes.data, layouts[-1][1])
        bypass_cache = results[0].nbytes >= UNCACHED_BYTES and _is_limited_by_memory(kernel)
        for result in results:
            start = result.ctypes.data
            bypass_cache = bypass_cache and start % 16 == 0 and start not in arrays
            arrays += (driver.WRITE, result.itemsize, start, 0)
        compiled = compile_kernel(kernel, bypass_cache)
        launch, address = _words(
            [0, size, SHARE, compiled.address, 0, len(arrays) // 4, *arrays, *scalars]
        )
        launch[4] = address + 8 * (6 + len(arrays))
        TEAM.run(min(self.threads, size // ELEMENTS_PER_THREAD), lambda: self._drive(address))
