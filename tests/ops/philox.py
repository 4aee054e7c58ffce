"""Philox4x32-10 in Python integers, from its published definition, to check the kernels against."""

import functools

DROPOUT, RRELU = 0, 1
WORD = 2**32


def block(counter: tuple[int, ...], key: tuple[int, ...]) -> tuple[int, ...]:
    (a, b, c, d), (k0, k1) = counter, key
    for _ in range(10):
        high_a, low_a = divmod(a * 0xD2511F53, WORD)
        high_c, low_c = divmod(c * 0xCD9E8D57, WORD)
        a, b, c, d = high_c ^ b ^ k0, low_c, high_a ^ d ^ k1, low_a
        k0, k1 = (k0 + 0x9E3779B9) % WORD, (k1 + 0xBB67AE85) % WORD
    return a, b, c, d


@functools.lru_cache(maxsize=64)
def uniforms(count: int, seed: int, offset: int, stream: int, first: int = 0) -> list[float]:
    """u for `count` elements from `first`, a multiple of 4."""
    key = (seed % WORD, seed // WORD)
    numbers = range(first // 4, (first + count + 3) // 4)
    words = [word for n in numbers for word in block((n % WORD, n // WORD, offset, stream), key)]
    return [(word >> 8) / 2**24 for word in words[:count]]
