from collections.abc import Callable
from typing import Any, Literal, NamedTuple


class Parameter(NamedTuple):
    """A formula's argument that is no tensor. It is read from the attributes on every run."""

    kind: Literal["scalar", "draws", "position"]
    dtype: str | None  # None: the type that the formula's result is computed in
    node: int
    read: Callable[[Any], Any]
