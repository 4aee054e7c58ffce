"""Native copies between strided memory and plain rows. All strides here are in bytes."""

from dataclasses import dataclass

from opserve_kernels.backends.llvm.machine import (
    SPAN,
    SQUARE,
    WIDE_SQUARE,
    copy_bytes,
    fill,
    load_flag,
    load_int16,
    load_int32,
    load_int64,
    transpose_16_bits,
    transpose_32_bits,
    transpose_64_bits,
)
from opserve_kernels.backends.llvm.native import inlined, native
from opserve_kernels.ir.tensor import Layout

ENDLESS = 1 << 62
SHORT_RUN = 512  # bytes. Up to this, a call to the C library costs more than the copy.


@dataclass(slots=True)
class Axis:
    size: int
    stride: int


@dataclass(slots=True)
class Axes:
    """A layout with at least one axis."""

    rank: int
    items: list[Axis]

    @classmethod
    def of(cls, layout: Layout, item: int) -> "Axes":
        axes = [Axis(size, stride * item) for size, stride in layout or [(1, 1)]]
        return cls(len(axes), axes)


@inlined
def locate(axes: Axes, index: int) -> int:
    offset = 0
    for number in range(axes.rank - 1):
        offset += index % axes.items[number].size * axes.items[number].stride
        index //= axes.items[number].size
    return offset + index * axes.items[axes.rank - 1].stride


@inlined
def run_length(axes: Axes, index: int) -> int:
    """How many elements from this one on are evenly spaced."""
    if axes.rank == 1:
        return ENDLESS
    return axes.items[0].size - index % axes.items[0].size


@inlined
def _repeated(source: int, item: int) -> int:
    """A word that is filled with copies of one element."""
    if item == 8:
        return load_int64(source)
    if item == 4:
        return (load_int32(source) & 0xFFFFFFFF) * 0x100000001
    if item == 2:
        return (load_int16(source) & 0xFFFF) * 0x1000100010001
    return (load_flag(source) & 0xFF) * 0x101010101010101


@inlined
def _copy_run(target: int, target_step: int, source: int, step: int, count: int, item: int) -> None:
    for number in range(count):
        copy_bytes(target + number * target_step, source + number * step, item)


@native
def _copy_elements(
    target: int, target_row: int, target_step: int,
    source: int, source_row: int, source_step: int,
    rows: int, columns: int, item: int,
) -> None:  # fmt: skip
    """Each size has its own loop, in which the copy is one instruction."""
    for row in range(rows):
        to, start = target + row * target_row, source + row * source_row
        if item == 4:
            _copy_run(to, target_step, start, source_step, columns, 4)
        elif item == 8:
            _copy_run(to, target_step, start, source_step, columns, 8)
        elif item == 2:
            _copy_run(to, target_step, start, source_step, columns, 2)
        else:
            _copy_run(to, target_step, start, source_step, columns, 1)


@inlined
def _copy_short_rows(
    target: int, target_row: int, source: int, source_row: int, rows: int, width: int, piece: int
) -> None:
    """In pieces of a fixed size, each one instruction. The last may overlap the one before it."""
    for row in range(rows):
        to, start = target + row * target_row, source + row * source_row
        for offset in range(0, width - piece, piece):
            copy_bytes(to + offset, start + offset, piece)
        copy_bytes(to + width - piece, start + width - piece, piece)


@inlined
def _copy_rows(
    target: int, target_row: int, source: int, source_row: int, rows: int, width: int
) -> None:
    if width > SHORT_RUN:
        for row in range(rows):
            copy_bytes(target + row * target_row, source + row * source_row, width)
    elif width >= 64:
        _copy_short_rows(target, target_row, source, source_row, rows, width, 64)
    else:
        _copy_short_rows(target, target_row, source, source_row, rows, width, 16)


@native
def _transpose(
    target: int, target_row: int, source: int, source_step: int, rows: int, columns: int, item: int
) -> None:
    """The source's columns and the target's rows are contiguous. Both sides are whole squares."""
    side = WIDE_SQUARE if item == 8 else SQUARE
    for column in range(0, columns, side):
        for row in range(0, rows, side):
            to = target + row * target_row + column * item
            start = source + column * source_step + row * item
            if item == 4:
                transpose_32_bits(to, target_row, start, source_step)
            elif item == 8:
                transpose_64_bits(to, target_row, start, source_step)
            else:
                transpose_16_bits(to, target_row, start, source_step)


@native
def copy_block(
    target: int, target_row: int, target_step: int,
    source: int, source_row: int, source_step: int,
    rows: int, columns: int, item: int,
) -> None:  # fmt: skip
    """Copy a matrix. On each side, `row` is the stride between rows and `step` that along one."""
    if target_step != item and target_row == item:
        target_row, target_step, rows, columns = target_step, target_row, columns, rows
        source_row, source_step = source_step, source_row
    done, width = 0, columns * item  # the columns that a quicker way has copied
    if target_step == item and source_step == item and width >= 16:
        _copy_rows(target, target_row, source, source_row, rows, width)
        return
    if target_step == item and source_step == 0 and width >= SPAN:
        for row in range(rows):
            word, to = _repeated(source + row * source_row, item), target + row * target_row
            for offset in range(0, width - SPAN, SPAN):
                fill(to + offset, word)
            fill(to + width - SPAN, word)
        return
    if target_step == item and source_row == item and item > 1 and rows >= SQUARE:
        done, whole = columns - columns % SQUARE, rows - rows % SQUARE
        _transpose(target, target_row, source, source_step, whole, done, item)
        to, start = target + whole * target_row, source + whole * item
        _copy_elements(to, target_row, item, start, item, source_step, rows - whole, done, item)
    to, start, columns = target + done * target_step, source + done * source_step, columns - done
    if columns < SQUARE and columns < rows:  # the longer side makes the better inner loop
        _copy_elements(
            to, target_step, target_row, start, source_step, source_row, columns, rows, item
        )
    else:
        _copy_elements(
            to, target_row, target_step, start, source_row, source_step, rows, columns, item
        )
