"""Matrix products: the native blocking loops round the microkernels.

A tile's sums gather in scratch memory, a chain of terms at a time. The last chain writes the
result, unless passes follow that do: the product's epilogue, or a copy that rounds or rearranges.
"""

from dataclasses import dataclass

from opserve_kernels.backends.llvm.copying import Axes, copy_block, locate, run_length
from opserve_kernels.backends.llvm.microkernel import Sweep
from opserve_kernels.backends.llvm.native import call, inlined, native, record_at
from opserve_kernels.backends.llvm.passes import IN_BLOCK, LOCAL, KernelCall, Thread, run_call

# A new chain of fmas starts at each multiple of this many terms, and the chains are added in order.
# That makes the bits the same for any tile, and the error of a long product smaller.
CHAIN = 256
WIDEST_PANEL = 64  # in columns. Every CPU's panels divide it.
RESIDENT = -3  # in place of a slot: the offset is the address of a packed weight


@dataclass(slots=True)
class Matrices:
    """A batch of them. All strides are in bytes."""

    slot: int
    offset: int
    batch: Axes
    down: Axes  # only a convolution's windows have more than one axis down or along
    along: Axes
    period: int  # the rows after which `down` moves on by its last stride
    row: int  # the first stride of `down`
    step: int  # and of `along`
    panel_columns: int
    panel: int  # from one panel to the next
    ready_columns: int  # microkernels read this many where they lie. The others are packed first.


@dataclass(slots=True)
class Strip:
    rows: int
    kernel: int


@dataclass(slots=True)
class Microkernels:
    """Those of one width."""

    columns: int
    strips: list[Strip]  # the tallest first


@dataclass(slots=True)
class Prefetching:
    """How the strips of one panel share the work of fetching the next into the cache."""

    strips: int  # those that take part
    step: int  # from term to term
    jump: int  # from strip to strip


@dataclass(slots=True)
class ProductTiles:
    a: Matrices
    b: Matrices
    out: Matrices
    item: int
    working_item: int
    rows: int
    columns: int
    terms: int
    tile_rows: int
    tile_columns: int
    row_blocks: int
    column_blocks: int
    sweep_terms: int  # less than CHAIN if the right operand is streamed, a few long rows at a time
    prefetching: Prefetching
    turning: int  # the microkernel for a row or two times a transposed matrix, or 0 for any other
    widths: int
    kernels: list[Microkernels]  # the widest first
    sweep: int  # these are places in scratch memory
    sums: int
    sums_row: int
    chains: int
    panel: int
    widened: int  # a chain's terms of a 16-bit left operand, or 0 for a wider one
    widened_row: int
    widening: list[KernelCall]  # the one call that fills it, if there is one
    count: int
    calls: list[KernelCall]


@inlined
def origin_of(thread: Thread, matrices: Matrices, matrix: int) -> int:
    """Where a matrix starts, or would start if more than the present block of it existed."""
    start = matrices.offset + locate(matrices.batch, matrix)
    if matrices.slot == RESIDENT:
        return start
    if matrices.slot == LOCAL:
        return thread.address + start
    if matrices.slot == IN_BLOCK:
        return thread.address + start - thread.block_row * max(matrices.row, matrices.step)
    return thread.slots[matrices.slot] + start


@native
def pack_panel(
    target: int, b: Matrices, origin: int, first_term: int, terms: int, first_column: int,
    columns: int, item: int,
) -> None:  # fmt: skip
    """Copy part of a right operand to the contiguous rows of a panel."""
    row, down, column = b.panel_columns * item, b.down.items[b.down.rank - 1].stride, 0
    while column < columns:
        width = min(columns - column, run_length(b.along, first_column + column))
        start = origin + locate(b.along, first_column + column)
        for phase in range(min(b.period, terms)):
            to = target + phase * row + column * item
            source = start + locate(b.down, first_term + phase)
            rows = (terms - phase + b.period - 1) // b.period
            copy_block(to, b.period * row, item, source, down, b.step, rows, width, item)
        column += width


@inlined
def _narrowest(task: ProductTiles, columns: int) -> int:
    """The number of the microkernels for some columns, which are no wider than those need."""
    number = task.widths - 1
    while number > 0 and task.kernels[number].columns < columns:
        number -= 1
    return number


@inlined
def _sweep_panel(thread: Thread, task: ProductTiles, first: int, columns: int, ahead: int) -> None:
    """Take the panel that starts at a column of the tile down its rows, and fetch from `ahead`."""
    address, fetching = thread.address + task.sweep, task.prefetching
    sweep, done, strips = record_at(Sweep, address), 0, 0
    while done < columns:
        kernels, row, height = task.kernels[_narrowest(task, columns - done)], 0, 0
        across = (first + done) * task.working_item
        while row < thread.rows:
            while kernels.strips[height].rows > thread.rows - row:
                height += 1
            fetched = ahead + strips * fetching.jump if strips < fetching.strips else sweep.b
            step = fetching.step if strips < fetching.strips else 0
            call(kernels.strips[height].kernel, address, row, across, fetched, step)
            row, strips = row + kernels.strips[height].rows, strips + 1
        done, sweep.b = done + kernels.columns, sweep.b + kernels.columns * task.item


@inlined
def _turn_columns(thread: Thread, task: ProductTiles, sweep: Sweep, corner: int) -> int:
    """Use the turning microkernel for as many of the tile's columns as it suits, and count them."""
    lanes, first = task.kernels[task.widths - 1].columns, 0
    while task.turning and sweep.terms % lanes == 0 and first + lanes <= thread.columns:
        for row in range(thread.rows):
            a, b = sweep.a + row * sweep.a_row, corner + first * task.b.step
            across, ahead = first * task.working_item, CHAIN * task.item
            earlier = sweep.earlier + row * sweep.sums_row + across if sweep.earlier else 0
            out = sweep.out + row * sweep.out_row + across
            call(task.turning, a, b, task.b.step, sweep.terms, earlier, out, ahead)
        first += lanes
    return first


@native
def add_terms(thread: Thread, task: ProductTiles, origin: int, first_term: int) -> None:
    """Some terms of every sum in the present tile. The thread's sweep must be filled in, apart from
    its right operand, whose matrix is at `origin`."""
    sweep, b = record_at(Sweep, thread.address + task.sweep), task.b
    width = b.panel_columns
    corner = origin + first_term * b.row + thread.first_column // width * b.panel
    for first in range(_turn_columns(thread, task, sweep, corner), thread.columns, width):
        column, columns = thread.first_column + first, min(width, thread.columns - first)
        sweep.b, sweep.b_row = corner + first // width * b.panel, b.row
        ahead = sweep.b + b.panel
        if task.sweep_terms < CHAIN:
            ahead = sweep.b + sweep.terms * b.row
        elif first + width >= thread.columns:  # the next is in the next chain, or the next tile
            has_more = first_term + sweep.terms < task.terms
            ahead = corner + sweep.terms * b.row if has_more else ahead - first_term * b.row
        if column + columns > b.ready_columns:
            sweep.b, sweep.b_row = thread.address + task.panel, width * task.item
            pack_panel(sweep.b, b, origin, first_term, sweep.terms, column, columns, task.item)
        _sweep_panel(thread, task, first, columns, ahead)


@inlined
def aim_at_output(thread: Thread, task: ProductTiles, matrix: int, first_row: int) -> None:
    """Have the sweep that finishes the present tile write the result, if no pass will."""
    if task.count == 0:
        sweep = record_at(Sweep, thread.address + task.sweep)
        corner = first_row * task.out.row + thread.first_column * task.item
        sweep.out, sweep.out_row = origin_of(thread, task.out, matrix) + corner, task.out.row


@native
def multiply_tile(
    thread: Thread, task: ProductTiles, matrix: int, first_row: int, rows: int, first_column: int
) -> None:
    thread.first_row, thread.rows = matrix * task.rows + first_row, rows
    left = origin_of(thread, task.a, matrix) + first_row * task.a.row
    right = origin_of(thread, task.b, matrix)
    sums, chains = thread.address + task.sums, thread.address + task.chains
    sweep = record_at(Sweep, thread.address + task.sweep)
    sweep.sums_row, sweep.out_row = task.sums_row, task.sums_row
    for first in range(0, task.terms, CHAIN):
        length = min(CHAIN, task.terms - first)
        sweep.a, sweep.a_row, sweep.a_step = left + first * task.a.step, task.a.row, task.a.step
        if task.widened:
            thread.first_column, thread.columns = first, length
            run_call(thread, task.widening[0])
            sweep.a, sweep.a_row = thread.address + task.widened, task.widened_row
            sweep.a_step = task.working_item
        thread.first_column = first_column
        thread.columns = min(task.tile_columns, task.columns - first_column)
        for done in range(0, length, task.sweep_terms):
            sweep.terms = min(task.sweep_terms, length - done)
            ends_chain = done + sweep.terms == length
            sweep.start, sweep.out = chains if done else 0, sums if ends_chain else chains
            sweep.earlier = sums if ends_chain and first else 0
            if first + done + sweep.terms == task.terms:
                aim_at_output(thread, task, matrix, first_row)
            add_terms(thread, task, right, first + done)
            sweep.a += sweep.terms * sweep.a_step
    for number in range(task.count):
        run_call(thread, task.calls[number])


@native
def run_product(thread: Thread, task: ProductTiles, ticket: int) -> None:
    block, across = ticket // task.column_blocks, ticket % task.column_blocks
    matrix, first_row = block // task.row_blocks, block % task.row_blocks * task.tile_rows
    rows = min(task.tile_rows, task.rows - first_row)
    multiply_tile(thread, task, matrix, first_row, rows, across * task.tile_columns)
