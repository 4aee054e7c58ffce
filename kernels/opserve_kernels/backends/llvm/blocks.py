"""Run attention natively, a block of queries at a time. See `compiler/block.py`."""

from dataclasses import dataclass
from typing import Any

from opserve_kernels.backends.llvm.copying import copy_block
from opserve_kernels.backends.llvm.microkernel import Sweep
from opserve_kernels.backends.llvm.native import inlined, native, record_at
from opserve_kernels.backends.llvm.passes import Thread, Tiles, run_call, run_tile
from opserve_kernels.backends.llvm.product import (
    CHAIN,
    Matrices,
    ProductTiles,
    add_terms,
    aim_at_output,
    multiply_tile,
    origin_of,
    pack_panel,
)

# A product is SUMMING if its terms are the block's rows, as in the gradient of the keys.
PASSES, BY_ROWS, SUMMING = range(3)


@dataclass(slots=True)
class Part:
    kind: int
    record: Any  # Tiles, ByRows or ProductTiles


@dataclass(slots=True)
class ByRows:
    """A product that makes a block's rows. Its right operand is packed once for each matrix."""

    product: ProductTiles
    source: Matrices


@dataclass(slots=True)
class Blocks:
    """Some rows of every matrix. If a part is SUMMING, they are one chain of its terms, and a
    piece is all of them. Otherwise a piece is a block."""

    matrix_rows: int
    first_row: int
    end_row: int
    block_rows: int
    piece_rows: int
    pieces_per_matrix: int
    count: int
    parts: list[Part]


@inlined
def _run_passes(thread: Thread, task: Tiles, rows: int) -> None:
    for row in range(0, rows, task.tile_rows):
        for across in range(task.column_blocks):
            run_tile(thread, task, thread.block_row + row, min(task.tile_rows, rows - row), across)


@inlined
def _make_rows(thread: Thread, part: ByRows, matrix: int, first_row: int, rows: int) -> None:
    task, grid, panels = part.product, part.product.grid, part.product.right.panels
    if thread.packed_matrix != matrix + 1:
        source = origin_of(thread, part.source, matrix)
        target = origin_of(thread, task.right.matrices, 0)
        for column in range(0, grid.columns, panels.columns):
            columns = min(panels.columns, grid.columns - column)
            pack_panel(target, task, part.source, source, 0, grid.terms, column, columns)
            target += panels.stride
    for column in range(0, grid.columns, grid.tile_columns):
        multiply_tile(thread, task, matrix, first_row, rows, column)


@inlined
def _add_rows(thread: Thread, task: ProductTiles, matrix: int, first: int, count: int) -> None:
    """The chain goes on from block to block. At its end it is added to the earlier chains' sum,
    which waits in the output, since another thread may have made it."""
    grid, left, out, end = task.grid, task.left, task.sums.out, first + count
    sums, chains = thread.address + task.sums.place, thread.address + task.chains
    ends_chain = end % CHAIN == 0 or end == grid.terms
    sweep = record_at(Sweep, thread.address + task.sweep)
    sweep.a = origin_of(thread, left.matrices, matrix) + first * left.step
    sweep.a_row, sweep.a_step, sweep.terms = left.row, left.step, count
    sweep.start, sweep.out = chains if first % CHAIN else 0, sums if ends_chain else chains
    sweep.earlier = sums if ends_chain and first >= CHAIN else 0
    sweep.sums_row, sweep.out_row = task.sums.row, task.sums.row
    thread.first_row, thread.rows = matrix * grid.rows, grid.rows
    thread.first_column, thread.columns = 0, grid.columns
    if ends_chain:
        aim_at_output(thread, task, matrix, 0)
    if sweep.earlier:
        item, earlier = out.item, origin_of(thread, out, matrix)
        copy_block(
            sums, task.sums.row, item, earlier, out.row, out.step, grid.rows, grid.columns, item
        )
    add_terms(thread, task, origin_of(thread, task.right.matrices, matrix), first)
    if ends_chain and task.sums.passes:
        run_call(thread, task.sums.calls[0])


@native
def run_blocks(thread: Thread, task: Blocks, piece: int) -> None:
    matrix = piece // task.pieces_per_matrix
    start = task.first_row + piece % task.pieces_per_matrix * task.piece_rows
    end = min(start + task.piece_rows, task.end_row)
    for first in range(start, end, task.block_rows):
        rows, thread.block_row = (
            min(task.block_rows, end - first),
            matrix * task.matrix_rows + first,
        )
        for number in range(task.count):
            part = task.parts[number]
            if part.kind == PASSES:
                _run_passes(thread, record_at(Tiles, part.record), rows)
            elif part.kind == BY_ROWS:
                _make_rows(thread, record_at(ByRows, part.record), matrix, first, rows)
            else:
                _add_rows(thread, record_at(ProductTiles, part.record), matrix, first, rows)
        thread.packed_matrix = matrix + 1
