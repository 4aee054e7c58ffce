"""A tensor that will exist when the steps run, as a strided view of some storage."""

import functools
import math
from typing import NamedTuple

from opserve_kernels.dtypes import ITEM_BYTES, MAX_RANK, Shape, Spec
from opserve_kernels.errors import OpError

# The (size, stride) of each axis, innermost first, with no axis of size 1 and no two that could be
# one. Element p lies at the sum of digit·stride over p's digits in that mixed radix.
Layout = tuple[tuple[int, int], ...]

# A model's layers repeat a few shapes many times, so shape arithmetic is cached.
_remembered = functools.lru_cache(maxsize=1024)
# Makes a NamedTuple from all its fields, in half its constructor's time. A model needs thousands.
from_fields = tuple.__new__


class Storage(NamedTuple):
    """The memory of one input, or of one step's result."""

    id: int
    dtype: str
    size: int

    @property
    def nbytes(self) -> int:
        return self.size * ITEM_BYTES[self.dtype]


class Tensor(NamedTuple):
    id: int  # of the value, which gradients follow; views of one storage have different ids
    dtype: str
    shape: Shape
    size: int
    storage: Storage
    strides: Shape  # in elements, like the offset; 0 repeats an element
    offset: int = 0

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype, self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def layout(self) -> Layout:
        return layout_of(self.shape, self.strides)

    @property
    def is_whole(self) -> bool:
        """Whether this tensor covers all of its storage, contiguously."""
        if self.size != self.storage.size:
            return False
        return self.strides == row_major(self.shape) or not self.size or is_contiguous(self.layout)

    def strides_for(self, shape: Shape) -> Shape:
        """The strides that broadcast it to `shape`."""
        if shape == self.shape:
            return self.strides
        return _repeating_strides(self.shape, self.strides, len(shape))


@_remembered
def _repeating_strides(shape: Shape, strides: Shape, rank: int) -> Shape:
    own = (0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
    return (0,) * (rank - len(shape)) + tuple(own)


@_remembered
def row_major(shape: Shape) -> Shape:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size
    return tuple(reversed(strides))


@_remembered
def layout_of(shape: Shape, strides: Shape) -> Layout:
    axes: list[tuple[int, int]] = []
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size == 1:
            continue
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = (axes[-1][0] * size, axes[-1][1])
        else:
            axes.append((size, stride))
    return tuple(axes)


def is_contiguous(layout: Layout) -> bool:
    return not layout or (len(layout) == 1 and layout[0][1] == 1)


@_remembered
def split_layout(layout: Layout, columns: int) -> tuple[Layout, Layout] | None:
    """The layouts along a row of `columns` elements and from row to row, if rows are all alike."""
    for number, (size, stride) in enumerate(layout):
        if columns == 1:
            return layout[:number], layout[number:]
        if columns < size:
            if size % columns:
                return None
            outer = (size // columns, stride * columns)
            return (*layout[:number], (columns, stride)), (outer, *layout[number + 1 :])
        if columns % size:
            return None
        columns //= size
    return layout, ()


@_remembered
def reshaped_strides(layout: Layout, shape: Shape) -> Shape | None:
    """The strides that give `shape` to the same elements, or None if they must be copied."""
    if is_contiguous(layout):
        return row_major(shape)
    strides = []
    for size in reversed(shape):
        halves = split_layout(layout, size)
        if halves is None or len(halves[0]) > 1:
            return None
        strides.append(halves[0][0][1] if halves[0] else 0)
        layout = halves[1]
    return tuple(reversed(strides))


def check_indexable(name: str, shape: Shape) -> None:
    if len(shape) > MAX_RANK:
        raise OpError(f"{name}: expected a rank of at most {MAX_RANK}, got {len(shape)}")
    if math.prod(filter(None, shape)) >= 2**60:
        though = ", though it is empty" * (0 in shape)
        raise OpError(f"{name}: the shape {list(shape)} is too large to index{though}")
