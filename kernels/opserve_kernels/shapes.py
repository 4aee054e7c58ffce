"""Shape rules that several ops share."""

from itertools import zip_longest
from typing import Any

from opserve_kernels.dtypes import Shape
from opserve_kernels.errors import OpError, quote
from opserve_kernels.steps import Builder, Tensor


def expect_shape(name: str, tensor: Tensor, *allowed: Shape) -> None:
    if tensor.shape not in allowed:
        expected = " or ".join(dict.fromkeys(str(list(shape)) for shape in allowed))
        raise OpError(f"{name}: expected the shape {expected}, got {list(tensor.shape)}")


def last_size(name: str, tensor: Tensor) -> int:
    if tensor.rank == 0:
        raise OpError(f"{name}: expected a rank of at least 1, got a 0-d tensor")
    return tensor.shape[-1]


def resolve_axes(axis: int | tuple[int, ...], tensor: Tensor) -> tuple[int, ...]:
    """Non-negative axes, in order."""
    given = (axis,) if isinstance(axis, int) else axis
    rank = tensor.rank
    for number in given:
        if not -rank <= number < rank:
            expected = f"a value in [{-rank}, {rank})" if rank else "none"
            shape = list(tensor.shape)
            raise OpError(f"axis: expected {expected} for the shape {shape}, got {quote(number)}")
    axes = tuple(sorted({number % rank for number in given}))
    if len(axes) != len(given):
        raise OpError(f"axis: expected each axis once, got {quote(list(given))}")
    return axes


def broadcast_shape(x: Tensor, y: Tensor) -> Shape:
    pairs = list(zip_longest(reversed(x.shape), reversed(y.shape), fillvalue=1))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        raise OpError(
            f"y: expected a shape that broadcasts with x's {list(x.shape)}, got {list(y.shape)}"
        )
    return tuple(b if a == 1 else a for a, b in reversed(pairs))


def sum_to(builder: Builder[Any], gradient: Tensor, like: Tensor) -> Tensor:
    """Undo broadcasting: sum `gradient` over the axes along which `like` was repeated."""
    if gradient.size != like.size:
        padded = (1,) * (gradient.rank - like.rank) + like.shape
        axes = [axis for axis, size in enumerate(padded) if size != gradient.shape[axis]]
        gradient = builder.reduce("sum", gradient, axes)
    return builder.convert(gradient.reshape(like.shape), like.dtype)
