"""Memory in which a stray read or write shows: poison beside each array, then a forbidden page."""

import ctypes
import mmap

import numpy as np

from opserve_kernels.dtypes import NUMPY_DTYPES, address_of

PAGE = mmap.PAGESIZE
# As floats, NaN and a huge number. A maximum may drop the first, and a zero may cancel the second.
POISONS = (0xFF, 0x7B)
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int


class Guards:
    """Gives out arrays that touch a forbidden page, at their start or at their end."""

    def __init__(self, random):
        self._random = random
        self.poison = random.choice(POISONS)
        self._margins = []

    def poisoned(self, size, dtype="uint8"):
        nbytes = size * NUMPY_DTYPES[dtype].itemsize
        spare = -nbytes % PAGE
        memory = mmap.mmap(-1, nbytes + spare + 2 * PAGE, mmap.MAP_PRIVATE)
        pages = np.frombuffer(memory, np.uint8)
        for guard in (pages[:PAGE], pages[-PAGE:]):
            assert _mprotect(address_of(guard), PAGE, 0) == 0
        inside = pages[PAGE:-PAGE]
        inside[:] = self.poison
        start = self._random.choice([0, spare, spare])
        self._margins += inside[:start], inside[start + nbytes :]
        return inside[start : start + nbytes].view(NUMPY_DTYPES[dtype])

    def forbid_writes(self, array):
        start = address_of(array)
        if array.size:
            assert _mprotect(start - start % PAGE, start % PAGE + array.nbytes, mmap.PROT_READ) == 0

    def check_margins(self):
        for margin in self._margins:
            assert (margin == self.poison).all(), "memory beside an array was written"
