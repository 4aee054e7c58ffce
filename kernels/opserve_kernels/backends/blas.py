"""Matrix products on the CPU. BLAS does each piece on one thread, and the kernels' own team shares
the pieces out, since BLAS's threads would spin against the next kernel and the front end."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from threadpoolctl import LibController, ThreadpoolController

from opserve_kernels.backends.team import TEAM
from opserve_kernels.dtypes import HostArray

T = TypeVar("T")
Convert = Callable[[HostArray, HostArray], object]

# Below this many multiplications each, waking a thread costs more than it saves.
WORK_PER_THREAD = 1 << 22
_LEAST_SIDE = 16  # a thinner product is limited by memory, and costs about as much as this one
PANEL_ELEMENTS = 1 << 20  # of float32, which stay in cache between being converted and being used


@functools.cache
def _libraries() -> list[LibController]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


class _SingleThreaded:
    """BLAS's thread count belongs to the whole process, so the last user puts it back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._original: list[tuple[LibController, int]] = []

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                counts = ((library, library.num_threads) for library in _libraries())
                self._original = [(library, count) for library, count in counts if count != 1]
                for library, _ in self._original:
                    library.set_num_threads(1)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                for library, count in self._original:
                    library.set_num_threads(count)


_SINGLE_THREADED = _SingleThreaded()


def share_out(pieces: Sequence[T], work: Callable[[T], object]) -> None:
    remaining = iter(list(pieces))  # a list's iterator gives each item to one thread only

    def take_pieces() -> None:
        with np.errstate(all="ignore"):
            for piece in remaining:
                work(piece)

    with _SINGLE_THREADED:
        TEAM.run(len(pieces), take_pieces)


def useful_threads(threads: int, *sides: int) -> int:
    m, n, k = (max(side, _LEAST_SIDE) for side in sides)
    return max(1, min(threads, m * n * k // WORK_PER_THREAD))


def parts(length: int, count: int) -> list[slice]:
    step = -(-length // (count * _LEAST_SIDE)) * _LEAST_SIDE
    return [slice(start, start + step) for start in range(0, length, step)]


@functools.lru_cache(maxsize=256)
def _cells(threads: int, m: int, n: int, k: int) -> list[tuple[slice, slice]]:
    """Each thread packs its own rows of the left operand and columns of the right, so the output is
    cut into the grid whose cells have the least perimeter."""
    threads = useful_threads(threads, m, n, k)
    rows = min(
        (r for r in range(1, threads + 1) if threads % r == 0),
        key=lambda r: m / r + n * r / threads,
    )
    return [(across, down) for across in parts(m, rows) for down in parts(n, threads // rows)]


def multiply(left: HostArray, right: HostArray, out: HostArray, threads: int) -> None:
    cells = _cells(threads, *out.shape, len(right))
    share_out(cells, lambda at: np.matmul(left[at[0]], right[:, at[1]], out=out[at]))


def multiply_by_panels(
    narrow: HostArray,
    wide: HostArray,
    out: HostArray,
    convert: Convert,
    threads: int,
    *,
    by_rows: bool,
) -> None:
    """out = narrow·wide, or narrowᵀ·wide without `by_rows`, where `narrow` is a large 16-bit matrix
    and the others are thin. It is widened a panel of rows at a time, which stays in cache."""
    rows, width = narrow.shape
    step = max(1, PANEL_ELEMENTS // width)
    threads = useful_threads(threads, rows, width, out.shape[1])
    shares = parts(rows, threads)
    sums = np.zeros((0 if by_rows else len(shares), *out.shape), np.float32)

    def work(number: int) -> None:
        scratch = np.empty((step, width), np.float32)
        start, end, _ = shares[number].indices(rows)
        for first in range(start, end, step):
            span = slice(first, min(first + step, end))
            panel = scratch[: span.stop - first]
            convert(narrow[span], panel)
            if by_rows:
                out[span] = panel @ wide
            else:
                sums[number] += panel.T @ wide[span]

    share_out(range(len(shares)), work)
    if not by_rows:
        with np.errstate(all="ignore"):
            sums.sum(axis=0, out=out)
