"""Describe where a product's operands lie, as the records that `product.py` reads."""

import math

from opserve_kernels.backends.llvm.copying import Axes
from opserve_kernels.backends.llvm.jit import host_registers
from opserve_kernels.backends.llvm.product import Matrices
from opserve_kernels.backends.llvm.tiling import Packer
from opserve_kernels.compiler.tasks import Access
from opserve_kernels.dtypes import ITEM_BYTES
from opserve_kernels.ir.tensor import Layout, Tensor, layout_of, split_layout

_NO_AXES = Axes.of((), 0)
ABSENT = Matrices(0, 0, 0, _NO_AXES, _NO_AXES, _NO_AXES, 0, 0, 0)


def _matrices(
    packer: Packer, slot: int, offset: int, item: int, batch: Layout, down: Layout, along: Layout
) -> Matrices:
    by_batch, by_row, by_column = (packer.axes(layout, item) for layout in (batch, down, along))
    period = math.prod(size for size, _ in down[:-1])
    row, step = by_row.items[0].stride, by_column.items[0].stride
    return Matrices(slot, offset, item, by_batch, by_row, by_column, period, row, step)


def is_padded(packer: Packer, tensor: Tensor) -> bool:
    """Whether its rows go on to a whole number of panels, as those of a block do."""
    return tensor.storage in packer.locals and tensor.is_whole


def strided(packer: Packer, tensor: Tensor) -> Matrices:
    """A tensor in ordinary memory, or one that exists a block of rows at a time."""
    item, (rows, columns) = ITEM_BYTES[tensor.dtype], tensor.shape[-2:]
    if local := packer.locals.get(tensor.storage):
        return _in_block(packer, tensor, local.slot, local.offset, local.pitch)
    slot, start = packer.places[tensor.storage]
    batch = layout_of(tensor.shape[:-2], tensor.strides[:-2])
    down, along = (rows, tensor.strides[-2]), (columns, tensor.strides[-1] if columns > 1 else 1)
    return _matrices(packer, slot, start + tensor.offset * item, item, batch, (down,), (along,))


def _in_block(packer: Packer, tensor: Tensor, slot: int, offset: int, pitch: int) -> Matrices:
    """It is all of its storage, or the transpose of that."""
    (rows, columns), item = tensor.shape[-2:], ITEM_BYTES[tensor.dtype]
    if not tensor.is_whole:
        batch = ((1, columns * pitch),)
        return _matrices(packer, slot, offset, item, batch, ((rows, 1),), ((columns, pitch),))
    batch = ((1, rows * pitch),)
    return _matrices(packer, slot, offset, item, batch, ((rows, pitch),), ((columns, 1),))


def unfolded(packer: Packer, source: Access, shape: tuple[int, ...]) -> Matrices:
    """A view that would have to be copied to take this shape, such as a convolution's windows."""
    item, (slot, start) = ITEM_BYTES[source.storage.dtype], packer.places[source.storage]
    by_column = split_layout(source.layout, shape[-1])
    by_row = by_column and split_layout(by_column[1], shape[-2])
    assert by_column is not None
    assert by_row is not None
    offset = start + source.offset * item
    return _matrices(packer, slot, offset, item, by_row[1], by_row[0], by_column[0])


def packed(packer: Packer, slot: int, offset: int, tensor: Tensor) -> Matrices:
    """One matrix of the tensor, laid out as `panels.py` says."""
    item, terms = ITEM_BYTES[tensor.dtype], tensor.shape[-2]
    width = host_registers().panel_columns
    return _matrices(packer, slot, offset, item, ((1, 0),), ((terms, width),), ((width, 1),))
