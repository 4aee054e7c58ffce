"""Operators that pick elements by index."""

import math

from opserve_kernels.errors import OpError, quote
from opserve_kernels.ir.formula.expr import Expr, select
from opserve_kernels.ir.tensor import Tensor, check_indexable
from opserve_kernels.onnx.context import Context, axis_of, expect_rank, only
from opserve_kernels.onnx.model import FileError
from opserve_kernels.onnx.operators.moving import part
from opserve_kernels.onnx.operators.table import Ints, operator
from opserve_kernels.ops import ranking
from opserve_kernels.ops.indexing import take, take_along


def check_indices(c: Context, index: Tensor, size: int, guarded: Tensor) -> None:
    """Check the node's last input as indices. A constant is checked now, and not on each run."""
    name, values = c.node.inputs[-1], c.values_of(index)
    if values is None or values.size > 1:
        c.builder.check_indices(c.described(name), index, range(-size, size), guarded)
    elif values.size and not -size <= values.item() < size:
        got = f"{values.item()} at {[0] * values.ndim}"
        raise OpError(f"{quote(name)}: expected indices in [{-size}, {size}), got {got}")


@operator("Gather")
def gather(c: Context, x: Tensor, index: Tensor, *, axis: int) -> Tensor:
    axis, values = axis_of(axis, x.rank), c.values_of(index)
    size = x.shape[axis]
    if values is not None and values.size == 1 and -size <= (place := values.item()) < size:
        one = part(c, x, axis, range(place % size, place % size + 1))
        return c.builder.reshape(one, x.shape[:axis] + index.shape + x.shape[axis + 1 :])
    out = take(c.builder, x, index, axis)
    check_indices(c, index, size, out)
    return out


@operator("GatherElements")
def gather_elements(c: Context, x: Tensor, index: Tensor, *, axis: int) -> Tensor:
    axis = axis_of(axis, x.rank)
    expect_rank("indices", index, x.rank)
    sizes = (*index.shape[:axis], x.shape[axis], *index.shape[axis + 1 :])
    if any(size > own for size, own in zip(sizes, x.shape, strict=True)):
        raise OpError(
            f"indices: expected sizes within {list(x.shape)} apart from axis {axis}, "
            f"got {list(index.shape)}"
        )
    out = take_along(c.builder, c.builder.slice(x, tuple(map(range, sizes))), index, axis)
    check_indices(c, index, x.shape[axis], out)
    return out


@operator("GatherND")
def gather_nd(c: Context, x: Tensor, index: Tensor, *, batch_dims: int = 0) -> Tensor:
    if not 0 <= batch_dims < min(x.rank, index.rank):
        raise FileError(f"batch_dims: expected less than both inputs' ranks, got {batch_dims}")
    builder, batch, end = c.builder, x.shape[:batch_dims], batch_dims + index.shape[-1]
    if index.shape[:batch_dims] != batch or not batch_dims < end <= x.rank:
        raise OpError(
            f"indices: expected {batch_dims} leading sizes like those of {list(x.shape)}, and a "
            f"last size from 1 to {x.rank - batch_dims}, got {list(index.shape)}"
        )
    sizes, rest = x.shape[batch_dims:end], x.shape[end:]
    check_indexable("the result", index.shape[:-1] + rest)
    columns = [part(c, index, index.rank - 1, range(n, n + 1)) for n in range(len(sizes))]
    flat = builder.fill(0, "int64", ())
    for column, size in zip(columns, sizes, strict=True):
        flat = c.apply(_next_digit, flat, column, size)
    rows = builder.reshape(x, (math.prod(batch), math.prod(sizes), math.prod(rest)))
    places = builder.reshape(flat, (math.prod(batch), math.prod(index.shape[batch_dims:-1]), 1))
    out = builder.reshape(builder.gather(rows, places), index.shape[:-1] + rest)
    for number, (column, size) in enumerate(zip(columns, sizes, strict=True)):
        name = f"{quote(c.node.inputs[1])}[..., {number}]{c.origin(c.node.inputs[1])}"
        indices = builder.reshape(column, index.shape[:-1])
        builder.check_indices(name, indices, range(-size, size), out)
    return out


def _next_digit(flat: Expr, index: Expr, size: Expr) -> Expr:
    index = index.to("int64")
    return flat * size + select(index < 0, index + size, index)


@operator("TopK", known=("k",))
def top_k(
    c: Context, x: Tensor, *, k: Ints | int, axis: int, largest: int = 1, sorted: int = 1
) -> list[Tensor]:
    axis = axis_of(axis, x.rank)
    return list(c.run(ranking.topk, x, k=only("k", k), axis=axis, largest=bool(largest)))
