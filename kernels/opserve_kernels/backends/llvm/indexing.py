"""Native gathers, scatters, writes of rows, top-k searches and index checks."""

import math
from dataclasses import dataclass

from opserve_kernels.backends.llvm.copying import copy_block
from opserve_kernels.backends.llvm.machine import (
    SPAN,
    add_double,
    add_doubles,
    add_float,
    add_floats,
    clear_bytes,
    copy_bytes,
    load_int32,
    load_int64,
    store_int64,
)
from opserve_kernels.backends.llvm.native import WORD, inlined, native
from opserve_kernels.backends.llvm.passes import Thread
from opserve_kernels.backends.llvm.tiling import PIECE, Packer
from opserve_kernels.dtypes import ITEM_BYTES
from opserve_kernels.ir.steps import Check, Gather, Scatter, TopK, WriteRows
from opserve_kernels.ir.tensor import Tensor

SCATTERED_COLUMNS = 256  # in one unit of work; no two threads ever add to the same element
COPIED_BYTES = 2 << 20  # in a piece. A write in place passes over those, so they are few.
IndexStep = Gather | Scatter | WriteRows | TopK | Check


@dataclass(slots=True)
class Strided:
    """A tensor of three axes, with its strides in bytes."""

    slot: int
    offset: int
    item: int
    outer: int
    middle: int
    inner: int


@dataclass(slots=True)
class Indexing:
    """`table` is [outer, limit, inner], and `index` and `picked` are [outer, count, inner]."""

    table: Strided
    index: Strided
    picked: Strided
    limit: int
    count: int
    inner: int
    units: int
    units_per_piece: int


@dataclass(slots=True)
class TableCopy:
    source: Strided
    target: Strided
    nbytes: int


@inlined
def _at(thread: Thread, tensor: Strided, outer: int, middle: int, inner: int) -> int:
    start = thread.slots[tensor.slot] + tensor.offset
    return start + outer * tensor.outer + middle * tensor.middle + inner * tensor.inner


@inlined
def _given_index(thread: Thread, task: Indexing, outer: int, middle: int, inner: int) -> int:
    address = _at(thread, task.index, outer, middle, inner)
    if task.index.item == WORD:  # noqa: SIM108, since a native conditional would load both
        index = load_int64(address)
    else:
        index = load_int32(address)
    return index


@inlined
def _index_at(thread: Thread, task: Indexing, outer: int, middle: int, inner: int) -> int:
    """It is always inside the table, whatever the caller sent."""
    index = _given_index(thread, task, outer, middle, inner)
    return max(0, min(index + task.limit if index < 0 else index, task.limit - 1))


@native
def run_gather(thread: Thread, task: Indexing, piece: int) -> None:
    """A unit is one index's row of the result."""
    first, item = piece * task.units_per_piece, task.table.item
    run = task.inner if task.index.inner == 0 else 1  # the elements that share an index
    for unit in range(first, min(first + task.units_per_piece, task.units)):
        outer, middle = unit // task.count, unit % task.count
        for inner in range(0, task.inner, run):
            index = _index_at(thread, task, outer, middle, inner)
            source = _at(thread, task.table, outer, index, inner)
            target = _at(thread, task.picked, outer, middle, inner)
            copy_block(target, 0, item, source, 0, task.table.inner, 1, run, item)


@inlined
def _add_run(target: int, source: int, step: int, count: int, item: int) -> None:
    whole = count * item // SPAN * SPAN if step == item else 0
    for offset in range(0, whole, SPAN):
        if item == WORD:
            add_doubles(target + offset, source + offset)
        else:
            add_floats(target + offset, source + offset)
    for number in range(whole // item, count):
        if item == WORD:
            add_double(target + number * item, source + number * step)
        else:
            add_float(target + number * item, source + number * step)


@native
def run_scatter(thread: Thread, task: Indexing, piece: int) -> None:
    """A unit is some columns of one matrix of the table."""
    first, item = piece * task.units_per_piece, task.table.item
    strips = (task.inner + SCATTERED_COLUMNS - 1) // SCATTERED_COLUMNS
    for unit in range(first, min(first + task.units_per_piece, task.units)):
        outer, start = unit // strips, unit % strips * SCATTERED_COLUMNS
        width = min(SCATTERED_COLUMNS, task.inner - start)
        together = task.limit if strips == 1 else 1  # the rows that are contiguous
        for row in range(0, task.limit, together):
            clear_bytes(_at(thread, task.table, outer, row, start), together * width * item)
        run = width if task.index.inner == 0 else 1
        for middle in range(task.count):
            for inner in range(start, start + width, run):
                index = _index_at(thread, task, outer, middle, inner)
                source = _at(thread, task.picked, outer, middle, inner)
                target = _at(thread, task.table, outer, index, inner)
                _add_run(target, source, task.picked.inner, run, item)


@native
def copy_table(thread: Thread, task: TableCopy, piece: int) -> None:
    source, target = _at(thread, task.source, 0, 0, 0), _at(thread, task.target, 0, 0, 0)
    if source != target:
        done = piece * COPIED_BYTES
        copy_bytes(target + done, source + done, min(COPIED_BYTES, task.nbytes - done))


@native
def run_write_rows(thread: Thread, task: Indexing, piece: int) -> None:
    """A unit is some columns of one matrix of the table."""
    first, item = piece * task.units_per_piece, task.table.item
    strips = (task.inner + SCATTERED_COLUMNS - 1) // SCATTERED_COLUMNS
    for unit in range(first, min(first + task.units_per_piece, task.units)):
        outer, start = unit // strips, unit % strips * SCATTERED_COLUMNS
        width = min(SCATTERED_COLUMNS, task.inner - start)
        for middle in range(task.count):
            index = _given_index(thread, task, 0, middle, 0)
            if index >= 0 and index < task.limit:
                source = _at(thread, task.picked, outer, middle, start)
                target = _at(thread, task.table, outer, index, start)
                copy_block(target, 0, item, source, 0, task.picked.inner, 1, width, item)


@inlined
def _ranks_lower(keys: int, step: int, a: int, b: int) -> bool:
    key, other = load_int64(keys + a * step), load_int64(keys + b * step)
    return key < other or (key == other and a > b)


@native
def _sift(keys: int, step: int, heap: int, size: int, hole: int, place: int) -> None:
    """Put `place` at or below `hole`, in a heap of places whose lowest in rank is on top."""
    while 2 * hole + 1 < size:
        child = 2 * hole + 1
        lower = load_int64(heap + child * WORD)
        right = load_int64(heap + min(child + 1, size - 1) * WORD)
        if _ranks_lower(keys, step, right, lower):
            child, lower = child + 1, right
        if not _ranks_lower(keys, step, lower, place):
            break
        store_int64(heap + hole * WORD, lower)
        hole = child
    store_int64(heap + hole * WORD, place)


@native
def run_top_k(thread: Thread, task: Indexing, piece: int) -> None:
    """A unit is a row. The best places so far are a heap in the result, which is then sorted."""
    first, k, step = piece * task.units_per_piece, task.count, task.table.middle
    for row in range(first, min(first + task.units_per_piece, task.units)):
        keys, heap = _at(thread, task.table, row, 0, 0), _at(thread, task.index, row, 0, 0)
        for done in range(k):
            _sift(keys, step, heap, k, k - 1 - done, k - 1 - done)
        for place in range(k, task.limit):
            if _ranks_lower(keys, step, load_int64(heap), place):
                _sift(keys, step, heap, k, 0, place)
        for done in range(1, k):
            last = load_int64(heap + (k - done) * WORD)
            store_int64(heap + (k - done) * WORD, load_int64(heap))
            _sift(keys, step, heap, k - done, 0, last)


@native
def has_failed(thread: Thread, check: Indexing) -> bool:
    return load_int64(_at(thread, check.index, 0, 0, 0)) < check.limit


def _strided(packer: Packer, tensor: Tensor) -> Strided:
    item, (slot, start) = ITEM_BYTES[tensor.dtype], packer.places[tensor.storage]
    outer, middle, inner = (stride * item for stride in (*tensor.strides, 0)[:3])
    return Strided(slot, start + tensor.offset * item, item, outer, middle, inner)


def table_copy(packer: Packer, step: WriteRows) -> tuple[TableCopy, int]:
    """What comes before the rows are written, and its number of pieces."""
    nbytes = step.out.storage.nbytes
    record = TableCopy(_strided(packer, step.reads[0]), _strided(packer, step.out), nbytes)
    return record, -(-nbytes // COPIED_BYTES)


def indexing_work(step: IndexStep) -> int:
    """Roughly how many elements the step handles."""
    if isinstance(step, WriteRows):
        return step.reads[1].size
    if isinstance(step, Scatter):
        return step.out.size + step.reads[0].size
    return 8 * step.reads[0].size if isinstance(step, TopK) else step.out.size


def indexing(packer: Packer, step: IndexStep) -> Indexing:
    match step:
        case Gather(picked, (table, index)):
            units = picked.shape[0] * picked.shape[1]
        case Scatter(table, (picked, index)) | WriteRows(table, (_, picked, index)):
            units = table.shape[0] * -(-table.shape[2] // SCATTERED_COLUMNS)
        case TopK(index, (table,)):
            picked, units = index, table.shape[0]
        case Check(_, (index, picked), shape):
            place = _strided(packer, index)
            return Indexing(place, place, place, math.prod(shape), 1, 1, 1, 1)
    sizes = table.shape[1], index.shape[1], table.shape[-1]
    tensors = _strided(packer, table), _strided(packer, index), _strided(packer, picked)
    return Indexing(*tensors, *sizes, units, max(1, PIECE * units // indexing_work(step)))
