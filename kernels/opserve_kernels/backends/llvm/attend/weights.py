"""Turn one tile's scores into weights, or into gradients, with the step's formula kernels."""

from opserve_kernels.backends.llvm.attend.products import multiply_by_rows
from opserve_kernels.backends.llvm.attend.records import (
    ABSENT,
    OUT,
    VALUE_GRAD,
    Formula,
    Heads,
    Tile,
    element_at,
)
from opserve_kernels.backends.llvm.copying import copy_block
from opserve_kernels.backends.llvm.machine import (
    add_double,
    add_float,
    clear_bytes,
    load_int32,
    load_int64,
    store_int64,
)
from opserve_kernels.backends.llvm.native import WORD, call, inlined, native, record_at
from opserve_kernels.backends.llvm.passes import STREAM_BYTES, STREAMS_AT, Stream
from opserve_kernels.ir.attending import DRAWS_PER_QUERY
from opserve_kernels.ir.formula.kernel import LANES


@native
def _give(tile: Tile, address: int, row: int) -> None:
    """Give the next formula its next operand, result or total."""
    stream = record_at(Stream, tile.thread.address + STREAMS_AT + tile.streams * STREAM_BYTES)
    stream.address, stream.row, stream.step = address, row, LANES * tile.task.item
    tile.streams += 1


@native
def _apply(tile: Tile, formula: Formula, rows: int, columns: int, head: int) -> None:
    thread, task = tile.thread, tile.task
    query = (tile.matrix * task.query_rows + tile.row) * task.heads + head
    first, length = query * DRAWS_PER_QUERY + tile.first_key, task.heads * DRAWS_PER_QUERY
    streams, scalars = thread.address + STREAMS_AT, thread.scalars + formula.scalars
    call(formula.kernel, streams, scalars, rows, columns, first, length, 0)
    tile.streams = 0


@inlined
def _bias_slot(bias: Heads, distance: int) -> int:
    return max(0, min(distance + bias.size // 2, bias.size - 1))


@inlined
def _fill_line(tile: Tile, head: int) -> None:
    """The bias, or -∞ outside the window, for each distance from a query to a key of the tile."""
    task, line, count = tile.task, tile.buffers.line, tile.queries - 1 + tile.keys
    least = tile.first_key - tile.position - tile.queries + 1
    if task.bias.slot == ABSENT and least + task.before >= 0 and least + count <= task.after + 1:
        clear_bytes(line, count * task.item)
        return
    for place in range(count):
        distance, bits = least + place, 0
        if distance > task.after or distance + task.before < 0:
            bits = task.hidden
        elif task.bias.slot != ABSENT:
            at = element_at(tile, task.bias, 0, head)
            at += _bias_slot(task.bias, distance) * task.bias.step
            if task.item == WORD:  # noqa: SIM108, since a native conditional would load both
                bits = load_int64(at)
            else:
                bits = load_int32(at)
        store_int64(line + place * task.item, bits)  # the next overwrites any spare half


@native
def _give_offsets(tile: Tile, head: int) -> None:
    """What is added to one head's scores. Each row reads the line from one place further back."""
    task, buffers, item = tile.task, tile.buffers, tile.task.item
    _fill_line(tile, head)
    _give(tile, buffers.line + (tile.queries - 1) * item, 0 - item)
    if task.mask.slot != ABSENT:
        mask, pitch, rows = task.mask, task.scores_row, tile.queries
        source = element_at(tile, mask, tile.row, head) + tile.first_key * mask.step
        copy_block(buffers.masks, pitch, item, source, mask.row, mask.step, rows, tile.keys, item)
        _give(tile, buffers.masks, pitch)


@native
def scale_sums(tile: Tile, formula: Formula, by: int) -> None:
    task = tile.task
    _give(tile, tile.buffers.sums, task.sums_row)
    _give(tile, by, task.item)
    _give(tile, tile.buffers.sums, task.sums_row)
    _apply(tile, formula, tile.heads * tile.queries, task.out.size, 0)


@native
def weigh(tile: Tile) -> None:
    """Fill the tile with the weights, and bring the peaks, totals and sums up to date."""
    task, buffers, formulas = tile.task, tile.buffers, tile.task.formulas
    item, pitch, rows = task.item, task.scores_row, tile.heads * tile.queries
    multiply_by_rows(tile, buffers.queries, task.key, buffers.scores)
    for first in range(0, rows, tile.queries):
        _give(tile, buffers.scores + first * pitch, pitch)
        _give_offsets(tile, tile.head + first // tile.queries)
        _give(tile, buffers.scores + first * pitch, pitch)
        _give(tile, buffers.block_values + first * item, item)
        _apply(tile, formulas.logits, tile.queries, tile.keys, 0)
    _give(tile, buffers.peaks, 0)
    _give(tile, buffers.block_values, 0)
    _give(tile, buffers.peaks, 0)
    _give(tile, buffers.bases, 0)
    _give(tile, buffers.decays, 0)
    _apply(tile, formulas.peaks, 1, rows, 0)
    for first in range(0, rows, tile.queries):
        _give(tile, buffers.scores + first * pitch, pitch)
        _give(tile, buffers.bases + first * item, item)
        _give(tile, buffers.scores + first * pitch, pitch)
        _give(tile, buffers.block_values + first * item, item)
        _apply(tile, formulas.weights, tile.queries, tile.keys, tile.head + first // tile.queries)
    _give(tile, buffers.totals, 0)
    _give(tile, buffers.decays, 0)
    _give(tile, buffers.block_values, 0)
    _give(tile, buffers.totals, 0)
    _apply(tile, formulas.totals, 1, rows, 0)
    if task.gives == OUT:
        scale_sums(tile, formulas.rescale, buffers.decays)


@native
def differentiate(tile: Tile) -> None:
    """Fill the tile with the probabilities, or with the gradients of the scores or logits."""
    task, buffers, pitch = tile.task, tile.buffers, tile.task.scores_row
    multiply_by_rows(tile, buffers.queries, task.key, buffers.scores)
    if task.gives != VALUE_GRAD:
        multiply_by_rows(tile, buffers.upstreams, task.value, buffers.pulls)
    for head in range(tile.head, tile.head + tile.heads):
        down = (head - tile.head) * tile.queries * pitch
        _give(tile, buffers.scores + down, pitch)
        _give_offsets(tile, head)
        _give(tile, element_at(tile, task.peak, tile.row, head), task.peak.row)
        _give(tile, element_at(tile, task.share, tile.row, head), task.share.row)
        if task.gives != VALUE_GRAD:
            _give(tile, buffers.pulls + down, pitch)
            _give(tile, element_at(tile, task.overlap, tile.row, head), task.overlap.row)
        _give(tile, buffers.scores + down, pitch)
        _apply(tile, task.formulas.logits, tile.queries, tile.keys, head)


@native
def add_by_distance(tile: Tile) -> None:
    """Add the gradients of the tile's logits to those of each query's own copy of the bias."""
    task = tile.task
    for row in range(tile.heads * tile.queries):
        query, source = row % tile.queries, tile.buffers.scores + row * task.scores_row
        out = element_at(tile, task.out, tile.row + query, tile.head + row // tile.queries)
        for key in range(tile.keys):
            slot = _bias_slot(task.bias, tile.first_key + key - tile.position - query)
            if task.item == WORD:
                add_double(out + slot * WORD, source + key * WORD)
            else:
                add_float(out + slot * task.item, source + key * task.item)
