"""What the two CPU back ends share: host memory, and an arena that is reused from run to run."""

import ctypes
import mmap
import platform
from collections import deque

import numpy as np

from opserve_kernels.backends.base import Backend
from opserve_kernels.compiler.memory import ALIGNMENT
from opserve_kernels.dtypes import DTYPE_NAMES, ITEM_BYTES, NUMPY_DTYPES, HostArray, address_of
from opserve_kernels.host import private_memory, usable_memory

_WORTH_ALIGNING = 1 << 14
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


def release_pages(unused: HostArray) -> None:
    """A run may have taken an arena that a far larger one left. Before it pauses it gives the rest
    back to the system, or each paused run could hold one such."""
    start = address_of(unused) + -address_of(unused) % mmap.PAGESIZE
    pages = (address_of(unused) + unused.nbytes - start) // mmap.PAGESIZE
    if pages > 0:
        _madvise(start, pages * mmap.PAGESIZE, mmap.MADV_DONTNEED)


class CpuBackend(Backend):
    device = "cpu"

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.memory_bytes = usable_memory()
        self.description = f"{platform.machine()}, {threads} thread{'s' * (threads > 1)}"
        self._spare_arena: deque[HostArray] = deque(maxlen=1)

    def used_bytes(self) -> int:
        return private_memory()

    def empty(self, dtype: str, size: int) -> HostArray:
        nbytes = size * ITEM_BYTES[dtype]
        if nbytes < _WORTH_ALIGNING:
            return np.empty(size, NUMPY_DTYPES[dtype])
        raw = np.empty(nbytes + ALIGNMENT, np.uint8)
        return np.ndarray(size, NUMPY_DTYPES[dtype], raw, -address_of(raw) % ALIGNMENT)

    def upload(self, source: HostArray) -> HostArray:
        copy = self.empty(DTYPE_NAMES[source.dtype], source.size)
        copy[:] = source
        return copy

    def download(self, source: HostArray, target: HostArray) -> None:
        target[:] = source

    def take_arena(self, nbytes: int) -> HostArray:
        """Scratch memory for a run. The last run's is reused if it fits, to avoid page faults."""
        arena = self._take_spare()
        if arena is not None and arena.size >= nbytes:
            return arena
        del arena
        return self.empty("uint8", max(nbytes, _WORTH_ALIGNING))

    def give_back(self, arena: HostArray) -> None:
        self._spare_arena.append(arena)

    def trim(self, keep_bytes: int = 0) -> None:
        arena = self._take_spare()
        if arena is not None and arena.size <= keep_bytes:
            self.give_back(arena)

    def _take_spare(self) -> HostArray | None:
        try:
            return self._spare_arena.pop()
        except IndexError:
            return None
