"""Classify a plain list's values, in order to choose its dtype."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from opserve_kernels.dtypes import HostArray

# "flags" are 0s and at least one 1. "long" is whole numbers that float32 would round.
ListKind = Literal["bool", "flags", "int", "long", "float"]

_EXACT_IN_FLOAT32 = 2**24


def kind_of_whole(values: Sequence[int] | HostArray, low: int, high: int) -> ListKind:
    """For integers that fit int64, given the least and the greatest of them."""
    if low >= 0 and high == 1:
        return "flags"
    if max(-low, high) <= _EXACT_IN_FLOAT32:
        return "int"
    exact = np.asarray(values, np.int64)
    with np.errstate(invalid="ignore"):  # 2⁶³ - 1 rounds up to what int64 cannot hold
        is_kept = exact.astype(np.float32).astype(np.int64) == exact
    return "int" if is_kept.all() and high < 2**63 - 1 else "long"
