"""Turn a NumPy index, such as [:, 0, None], into nodes, without knowing the tensor's rank."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opserve_client._errors import invalid
from opserve_client._types import Placeholder
from opserve_client.wire.message import quote

Node = tuple[str, dict[str, Any], dict[str, Any]]  # the op, its inputs besides x, and attributes
_FAR = 2**63 - 1  # past the end of any axis


def indexing_nodes(key: object) -> list[Node]:
    items = [_checked(item) for item in (key if isinstance(key, tuple) else (key,))]
    gaps = [place for place, item in enumerate(items) if item is Ellipsis]
    if len(gaps) > 1:
        raise invalid(f"index: expected at most one ..., got {len(gaps)}")
    picks = [item for item in items if isinstance(item, int) or _is_tensor(item)]
    if len(picks) > 1 and any(map(_is_tensor, picks)):
        raise invalid(
            "index: expected a tensor of indices to stand beside only slices, None and ...; "
            "index one axis at a time, or use take_along_axis"
        )
    # Axes before the ... count from the front, and those after it from the back.
    gap = gaps[0] if gaps else len(items)
    front = list(_with_axes(items[:gap]))
    back = [(-1 - axis, item) for axis, item in _with_axes(items[:gap:-1])]
    has_slices = any(isinstance(item, slice) for item in items)
    nodes = [_slicing([*front, *back])] if has_slices or (front and back) else []
    # Each side is done from the inside out, so that no node moves an axis that a later one needs.
    for axis, item in (*reversed(front), *reversed(back)):
        if item is None:
            nodes.append(("unsqueeze", {}, {"axis": axis}))
        elif isinstance(item, int):
            nodes.append(("select", {}, {"axis": axis, "index": item}))
        elif _is_tensor(item):
            nodes.append(("gather", {"index": item}, {"axis": axis}))
    return nodes


def _is_tensor(item: object) -> bool:
    return isinstance(item, Placeholder | np.ndarray | list)


def _is_mask(item: object) -> bool:
    """Whether an index is a list of bools, which the service would read as 0s and 1s."""
    while isinstance(item, list | tuple) and item:
        item = item[0]
    return isinstance(item, bool) or getattr(item, "dtype", None) == np.bool_


def _checked(item: Any) -> Any:
    if _is_tensor(item) and _is_mask(item):
        raise invalid("index: expected indices, got a mask; use numpy.flatnonzero(mask), or where")
    if item is None or item is Ellipsis or isinstance(item, slice) or _is_tensor(item):
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return int(item)
    raise invalid(
        f"index: expected an integer, a slice, None, ... or a tensor of indices, got {quote(item)}"
    )


def _with_axes(items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    axis = 0
    for item in items:
        yield axis, item
        axis += item is not None


def _slicing(items: Sequence[tuple[int, Any]]) -> Node:
    """A slice node. It lists every indexed axis, so the service refuses too many indices."""
    attrs: dict[str, list[int]] = {"axes": [], "starts": [], "ends": [], "strides": []}
    for axis, item in items:
        if item is not None:
            numbers = axis, *_bounds(item if isinstance(item, slice) else slice(None))
            for values, number in zip(attrs.values(), numbers, strict=True):
                values.append(number)
    return "slice", {}, attrs


def _bounds(part: slice) -> tuple[int, int, int]:
    try:
        step = _clamped(part.step, 1)
        first, last = (0, _FAR) if step > 0 else (_FAR, -_FAR)
        return _clamped(part.start, first), _clamped(part.stop, last), step
    except TypeError:
        raise invalid(f"index: expected a slice of integers, got {quote(part)}") from None


def _clamped(number: Any, default: int) -> int:
    return default if number is None else max(-_FAR, min(_FAR, operator.index(number)))
