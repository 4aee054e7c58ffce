"""Choose how a product is cut into tiles, and describe it as the record that `product.py` runs."""

import functools
import math
from collections.abc import Sequence

from opserve_kernels.backends.llvm import operands
from opserve_kernels.backends.llvm.jit import Compiled, host_registers
from opserve_kernels.backends.llvm.microkernel import (
    HEIGHTS,
    TALL,
    Registers,
    Sweep,
    name_of,
    render_microkernels,
)
from opserve_kernels.backends.llvm.native import WORD, fields_of
from opserve_kernels.backends.llvm.product import (
    CHAIN,
    RESIDENT,
    WIDEST_PANEL,
    Matrices,
    Microkernels,
    Prefetching,
    ProductTiles,
    Strip,
)
from opserve_kernels.backends.llvm.tiling import Packer, compile_kernel, whole_vectors
from opserve_kernels.backends.llvm.vectors import CACHE_LINE
from opserve_kernels.compiler.tasks import Access, Pass, Tiled
from opserve_kernels.dtypes import HALVES, ITEM_BYTES, working_dtype
from opserve_kernels.ir.formula.kernel import conversion, trace
from opserve_kernels.ir.steps import Product
from opserve_kernels.ir.tensor import Storage

TILE_ROWS, TILE_COLUMNS = 384, 256
# With few rows, the right operand is used too little to be worth packing. It is streamed from where
# it lies, a few long rows at a time. Half as many suit a row or two, which wait on memory alone.
STREAMED_TERMS, STREAMED_COLUMNS = 8, 4096
FEW_ROWS = 2
TILE_FLOPS = 1e9  # bounds the time between pauses
SHARED_FLOPS = 1e6  # a smaller tile is not worth a thread
FLOPS_PER_NANOSECOND = 80

Tile = tuple[int, int]  # its rows and columns


@functools.cache
def compile_microkernels(dtype: str, registers: Registers) -> tuple[Compiled, list[Microkernels]]:
    compile_kernel(trace(conversion(working_dtype(dtype), dtype)))  # which some shapes need
    code = Compiled(render_microkernels(dtype, registers))
    lanes = registers.vector_bytes // ITEM_BYTES[working_dtype(dtype)]
    return code, [
        Microkernels(width * lanes, [Strip(h, code.address(name_of(h, width))) for h in HEIGHTS])
        for width in registers.widths
    ]


def product_nanoseconds(step: Product) -> float:
    """A rough time on one core. With few rows, reading the right operand takes the longest."""
    flops = 2 * max(step.out.size * step.reads[0].shape[-1], TALL * step.reads[1].size)
    return flops / FLOPS_PER_NANOSECOND


def even_parts(length: int, count: int, unit: int) -> int:
    """The size of each of `count` nearly equal parts, in whole units."""
    return -(-length // (count * unit)) * unit


def _tile_shape(step: Product, most: Tile, threads: int) -> Tile:
    """Each row of tiles reads the right operand again, so columns are cut before rows."""
    *batch, rows, columns = step.out.shape
    terms, down, across = step.reads[0].shape[-1], -(-rows // most[0]), -(-columns // most[1])
    while True:
        height, width = even_parts(rows, down, TALL), even_parts(columns, across, WIDEST_PANEL)
        flops = 2 * max(min(height, rows), TALL) * min(width, columns) * terms
        count = math.prod(batch) * -(-rows // height) * -(-columns // width)
        is_uneven = count % threads and count < 8 * threads and flops > SHARED_FLOPS
        if not (is_uneven or flops > TILE_FLOPS) or (height, width) == (TALL, WIDEST_PANEL):
            return min(height, rows), width
        down, across = (down, across + 1) if width > WIDEST_PANEL else (down + 1, across)


def _prefetching(b: Matrices, item: int, terms: int, rows: int, kernel_columns: int) -> Prefetching:
    row_bytes = b.panel_columns * item
    if b.period > 1 or b.along.rank > 1:  # windows overlap, so they are in the cache already
        return Prefetching(0, 0, 0)
    if b.step != item:  # each strip fetches one column
        return Prefetching(b.panel_columns * (b.row == item), item, b.step)
    if b.row == row_bytes:  # a packed panel is contiguous, and each strip fetches a part of it
        strips = -(-rows // TALL) * (b.panel_columns // kernel_columns)
        step = -(-row_bytes // strips)
        return Prefetching(strips, step, step * min(terms, CHAIN))
    jump = max(CACHE_LINE, min(kernel_columns * item, 2 * CACHE_LINE))
    return Prefetching(row_bytes // jump + 1, b.row, jump)


def _copy(source: Access, target: Access, size: int) -> Pass:
    return Pass(conversion(source.storage.dtype, target.storage.dtype), size, (source,), (target,))


def _scratch_only(dtype: str, size: int) -> Access:
    return Access(Storage(0, dtype, size), 0, ((size, 1),))


def _place_sums(
    packer: Packer, step: Product, epilogue: Sequence[Pass], tile: Tile
) -> tuple[int, list[Pass]]:
    """Where the sums gather, and the passes that take them from there."""
    out, working = step.out, working_dtype(step.out.dtype)
    if epilogue and out.dtype == working:
        return packer.add_local(out.storage, *tile), list(epilogue)
    unrounded = _scratch_only(working, out.size)
    if epilogue:
        packer.add_local(out.storage, *tile)
    passes = [_copy(unrounded, Access.of(out), out.size), *epilogue]
    return packer.add_local(unrounded.storage, *tile), passes


def describe_product(
    packer: Packer, step: Product, epilogue: Sequence[Pass], b: Matrices, tile: Tile
) -> ProductTiles:
    """One that reads its left operand where it lies, and takes a whole chain at a time."""
    (rows, columns), terms = step.out.shape[-2:], step.reads[0].shape[-1]
    item, working_item = ITEM_BYTES[step.out.dtype], ITEM_BYTES[working_dtype(step.out.dtype)]
    _, kernels = compile_microkernels(step.out.dtype, host_registers())
    a = operands.strided(packer, step.reads[0])
    out = a if epilogue else operands.strided(packer, step.out)  # an epilogue leaves it unused
    # Microkernels write whole vectors of the working type, so those must fit the result's rows.
    fits = out.ready_columns or columns % kernels[0].columns in [0, *(k.columns for k in kernels)]
    if not epilogue and fits and out.step == item == working_item:
        sums, passes = packer.reserve(math.prod(tile) * item), list[Pass]()
    else:
        sums, passes = _place_sums(packer, step, epilogue, tile)
    sweep = packer.reserve(WORD * len(fields_of(Sweep)))
    panel = packer.reserve(min(terms, CHAIN) * b.panel_columns * item)
    calls = [packer.call(task, columns, tile) for task in passes]
    return ProductTiles(
        a=a, b=b, out=out, item=item, working_item=working_item,
        rows=rows, columns=columns, terms=terms, tile_rows=tile[0], tile_columns=tile[1],
        row_blocks=-(-rows // tile[0]), column_blocks=-(-columns // tile[1]), sweep_terms=CHAIN,
        prefetching=_prefetching(b, item, terms, tile[0], kernels[0].columns), turning=0,
        widths=len(kernels), kernels=kernels,
        sweep=sweep, sums=sums, sums_row=tile[1] * working_item, chains=0, panel=panel,
        widened=0, widened_row=0, widening=[], count=len(calls), calls=calls,
    )  # fmt: skip


def _widen_left(packer: Packer, step: Product, record: ProductTiles) -> None:
    """Have each chain's terms converted to plain rows of the working type."""
    left, chain = step.reads[0], min(whole_vectors(record.terms), CHAIN)
    wide = _scratch_only(working_dtype(left.dtype), left.size)
    pitch = chain + 16  # so that the rows fall in different sets of the cache
    record.widened = packer.add_local(wide.storage, record.tile_rows, pitch)
    record.widened_row = pitch * record.working_item
    copy = _copy(Access.of(left), wide, left.size)
    record.widening = [packer.call(copy, record.terms, (record.tile_rows, chain))]


def product_tiles(packer: Packer, task: Tiled, threads: int) -> tuple[ProductTiles, int]:
    """The record of a product that is a task of its own, and its number of tiles."""
    step = task.product
    assert step is not None
    right, (*batch, rows, columns) = step.reads[1], step.out.shape
    item = ITEM_BYTES[right.dtype]
    if task.unfolding:
        b = operands.unfolded(packer, task.unfolding.sources[0], right.shape)
    elif address := packer.packed_weights.get(right):
        b = operands.packed(packer, RESIDENT, address, right)
    else:
        b = operands.strided(packer, right)
    is_plain = not (task.unfolding or b.ready_columns)
    is_streamed = is_plain and rows <= TALL and b.step == item
    # The turning microkernel reads a row's terms as neighbours, which widening always makes them.
    has_plain_rows = right.dtype in HALVES or operands.strided(packer, step.reads[0]).step == item
    is_turned = is_plain and has_plain_rows and rows <= FEW_ROWS and b.row == item != b.step
    if is_streamed:  # it is not packed, and wider panels take fewer turns of the loop
        b.panel_columns, b.panel = WIDEST_PANEL, WIDEST_PANEL * item
    widest = STREAMED_COLUMNS if is_streamed else WIDEST_PANEL if is_turned else TILE_COLUMNS
    tile = _tile_shape(step, (TILE_ROWS, widest), threads)
    record = describe_product(packer, step, task.passes, b, tile)
    # The rest of the memory is needed only before the epilogue, which may stage its arrays there.
    if is_streamed:
        b.ready_columns = columns - columns % WIDEST_PANEL
        record.sweep_terms = STREAMED_TERMS if rows > FEW_ROWS else STREAMED_TERMS // 2
        record.chains = packer.reserve(tile[0] * record.sums_row)
    if is_turned:
        record.turning = compile_microkernels(right.dtype, host_registers())[0].address("turning")
    if right.dtype in HALVES:
        _widen_left(packer, step, record)
    return record, math.prod(batch) * record.row_blocks * record.column_blocks
