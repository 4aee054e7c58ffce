"""Follow Arrow's dictionaries, runs and list views to their values, and convert its decimals.

These can stand for far more data than they hold, so each step's size is checked against the limits
first.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from opserve_client.wire.message import Array, Memory, WireError

# The positions of the wanted elements of an array, as Arrow int64s. None means all, in order.
Picks = Any

_WORKING_BYTES = 32  # for each position: itself, and the temporaries that compute it
_DECIMALS_AT_ONCE = 1 << 14
_DECIMAL_TEXT_BYTES = 96


class Expansion:
    """A running count of what a body's encoded columns expand to, checked against the limits."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self._nbytes = 0

    def allow_positions(self, count: int) -> None:
        self.memory.check_expanded(self._nbytes + count)  # each stands for a byte at least
        self.memory.reserve(count * _WORKING_BYTES)

    def allow_values(self, count: int, kind: Any) -> None:
        nbytes = count * max(1, kind.bit_width // 8)
        self._nbytes += nbytes
        self.memory.check_expanded(self._nbytes)
        self.memory.reserve(nbytes)


def is_indirect(kind: Any) -> bool:
    return bool(pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind))


def is_list_view(kind: Any) -> bool:
    return bool(pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind))


def integers(array: Any) -> Array:
    """A view of signed integers that have no nulls. pyarrow's own conversion imports pandas."""
    width = array.type.bit_width // 8
    return np.frombuffer(array.buffers()[1] or b"", f"i{width}", len(array), array.offset * width)


def _as_picks(positions: Array) -> Picks:
    buffer = pa.py_buffer(np.ascontiguousarray(positions, np.int64).reshape(-1))
    return pa.Array.from_buffers(pa.int64(), positions.size, [None, buffer])


def picked(array: Any, picks: Picks) -> Any:
    return array if picks is None else array.take(picks)


def follow(array: Any, picks: Picks, expansion: Expansion) -> tuple[Any, Picks]:
    """Decode a dictionary or run-end array: return its values, and the selection among them."""
    expansion.allow_positions(len(array if picks is None else picks))
    if pa.types.is_dictionary(array.type):
        return array.dictionary, picked(array.indices, picks).cast(pa.int64())
    rows = np.arange(len(array)) if picks is None else integers(picks)
    runs = np.searchsorted(integers(array.run_ends), rows + array.offset, "right")
    return array.values, _as_picks(runs)


def spans(starts: Array, size: int, expansion: Expansion) -> Picks:
    """The picks for `size` elements from each start."""
    expansion.allow_positions(len(starts) * size)
    return _as_picks(starts[:, np.newaxis] + np.arange(size if len(starts) else 0))


def plain_numbers(name: str, leaves: Any, picks: Picks, expansion: Expansion) -> Any:
    """The picked leaves as floats, integers or bool. A decimal with no fraction is an integer."""
    if picks is not None:
        expansion.allow_values(len(picks), leaves.type)
        leaves = leaves.take(picks)
    if isinstance(leaves.type, pa.Bool8Type):
        expansion.memory.reserve(len(leaves))
        return leaves.storage.cast(pa.bool_())
    if not pa.types.is_decimal(leaves.type):
        return leaves
    text_bytes = min(len(leaves), _DECIMALS_AT_ONCE) * _DECIMAL_TEXT_BYTES
    expansion.memory.reserve(2 * 8 * len(leaves) + text_bytes)
    if leaves.type.scale == 0:
        try:
            return _through_text(leaves, pa.int64())
        except pa.ArrowInvalid:
            raise WireError(f"{name}: expected integers that fit int64, got a larger one") from None
    return _through_text(leaves, pa.float64())


def _through_text(decimals: Any, kind: Any) -> Any:
    """Convert decimals through text, which gives the nearest float.

    Arrow's direct cast turns 0.3 into 0.30000000000000004.
    """
    starts = range(0, len(decimals) or 1, _DECIMALS_AT_ONCE)
    blocks = (decimals.slice(start, _DECIMALS_AT_ONCE) for start in starts)
    return pa.concat_arrays([block.cast(pa.string()).cast(kind) for block in blocks])
