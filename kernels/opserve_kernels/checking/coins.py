"""Statistical tests that yes-or-no draws are independent and have the right probability.

Every test is a proven tail bound, corrected for the number of comparisons that it makes. So a sound
generator fails a test with probability below FALSE_ALARM, whatever the size.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from opserve_kernels.dtypes import HostArray

FALSE_ALARM = 1e-10  # for each test; no op gets more than eight tests
_SHORTEST_RUN = 8
_PERIODS = (*range(2, 33), 64, 128, 256, 512, 1024)  # as of vector lanes, warps and blocks
_MOST_SORTED = 1 << 20


class Coin(NamedTuple):
    heads: str  # the word for a true draw in messages, as in "12 are kept"
    chance: float
    leeway: float = 0  # how far rounding may shift the probability


def surprise(heads: Any, tosses: Any, coin: Coin) -> HostArray:
    """Chernoff's exponent: a count this far from the mean has probability below exp(-surprise)."""
    share = heads / np.maximum(tosses, 1)
    nearest = np.clip(share, coin.chance - coin.leeway, coin.chance + coin.leeway)
    with np.errstate(all="ignore"):
        of_heads = np.where(heads > 0, heads * np.log(share / nearest), 0)
        tails = tosses - heads
        return of_heads + np.where(tails > 0, tails * np.log((1 - share) / (1 - nearest)), 0)


def most_surprise(places: int) -> float:
    """The threshold of `surprise` for a two-sided test that is repeated in so many places."""
    return math.log(2 * max(1, places) / FALSE_ALARM)


def doubt_independence(heads: HostArray, tossed: HostArray, x: HostArray, coin: Coin) -> str | None:
    """Test that draws are independent of each other and of the input `x`.

    `tossed` marks the elements that have a draw.
    """
    if not tossed.any():
        return None
    heads = heads & tossed
    return (
        _doubt_runs(heads[tossed], coin, "in a row")
        or _doubt_groups(heads, tossed, coin)
        or _doubt_neighbours(heads.ravel(), tossed.ravel(), coin)
        or _doubt_pairs(heads.ravel(), tossed.ravel(), coin)
        or (_doubt_input(heads[tossed], x[tossed], coin) if x.shape == heads.shape else None)
    )


def _describe(heads: int, tosses: int, which: str, coin: Coin) -> str:
    return (
        f"of {tosses} draws {which}, {heads} are {coin.heads}, where independent ones have about "
        f"{coin.chance * tosses:.0f}"
    )


def _doubt_runs(heads: HostArray, coin: Coin, which: str) -> str | None:
    """Test the count in every run of elements whose length is a power of two."""
    before = np.concatenate([[0], np.cumsum(heads)])
    lengths = [n for power in range(heads.size.bit_length()) if (n := 1 << power) >= _SHORTEST_RUN]
    for length in lengths:
        counts = before[length:] - before[:-length]
        for count in (counts.min(), counts.max()):
            if surprise(count, length, coin) > most_surprise(heads.size * len(lengths)):
                return _describe(count, length, which, coin)
    return None


def _groupings(flags: HostArray) -> Iterator[tuple[str, HostArray]]:
    """For each way to group the elements, how to name a group and each group's count of flags."""
    flat = flags.ravel()
    for period in _PERIODS:
        whole = flat.size - flat.size % period
        counts = flat[:whole].reshape(-1, period).sum(0)
        counts[: flat.size - whole] += flat[whole:]
        yield f"at the positions {period}k + {{}}", counts
    for axis in range(flags.ndim if flags.ndim > 1 else 0):
        others = tuple(other for other in range(flags.ndim) if other != axis)
        yield f"at index {{}} of axis {axis}", flags.sum(others)


def _doubt_groups(heads: HostArray, tossed: HostArray, coin: Coin) -> str | None:
    limit = most_surprise(sum(_PERIODS) + sum(heads.shape))
    for (which, counts), (_, tosses) in zip(_groupings(heads), _groupings(tossed), strict=True):
        surprises = surprise(counts, tosses, coin)
        if surprises[worst := surprises.argmax()] > limit:
            return _describe(counts[worst], tosses[worst], which.format(worst), coin)
    return None


def _doubt_neighbours(heads: HostArray, tossed: HostArray, coin: Coin) -> str | None:
    """Test for nearby lanes that share a draw. This common fault shows here in fewer draws."""
    even, odd = slice(0, heads.size - 1, 2), slice(1, None, 2)
    is_pair = tossed[even] & tossed[odd]
    pairs, unlike = is_pair.sum(), (is_pair & (heads[even] != heads[odd])).sum()
    differing = Coin("unlike", 2 * coin.chance * (1 - coin.chance), 2 * coin.leeway)
    if surprise(unlike, pairs, differing) > most_surprise(1):
        return _describe(unlike, pairs, "and their neighbours", differing)
    return None


def _products_by_distance(values: HostArray) -> HostArray:
    """Σ values[i]·values[i + d], for every distance d from 1."""
    length = 1 << (2 * values.size - 1).bit_length()
    return np.fft.irfft(np.abs(np.fft.rfft(values, length)) ** 2, length)[1 : values.size]


def _doubt_pairs(heads: HostArray, tossed: HostArray, coin: Coin) -> str | None:
    """Test for draws that agree too often at some distance, as repeated or periodic ones do.

    The pairs at one distance split into two sets in which no two overlap. So Bernstein's inequality
    holds for their products, with the variance and the largest product each doubled.
    """
    products = _products_by_distance(np.where(tossed, heads - coin.chance, 0))
    if tossed.all():
        pairs = np.arange(tossed.size - 1, 0, -1.0)
    else:
        pairs = np.abs(_products_by_distance(tossed.astype(float)))
    variance = 2 * pairs * (coin.chance * (1 - coin.chance) + coin.leeway + coin.leeway**2) ** 2
    largest = 2 * (max(coin.chance, 1 - coin.chance) ** 2 + coin.leeway**2)
    limit = most_surprise(products.size)
    skew = largest * limit / 3
    allowed = pairs * coin.leeway**2 + skew + np.sqrt(skew**2 + 2 * variance * limit)
    if not (is_linked := np.abs(products) > allowed).any():
        return None
    first = int(is_linked.argmax())
    verb = "agree" if products[first] > 0 else "differ"
    return f"draws that are {first + 1} apart {verb} too often to be independent"


def _doubt_input(heads: HostArray, x: HostArray, coin: Coin) -> str | None:
    step = 1 + x.size // _MOST_SORTED
    heads, x = heads[::step], x[::step]
    for keys, name in ((x, "x"), (np.abs(x), "|x|")):
        if doubt := _doubt_runs(heads[np.argsort(keys, kind="stable")], coin, f"for like {name}"):
            return f"{doubt}; if x was made from the kernel's own seed, make it from another"
    return None
