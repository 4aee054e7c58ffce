"""Choose how a product is cut into tiles, and describe it as the record that `product.py` runs."""

import functools
import math
from collections.abc import Sequence

from opserve_kernels.backends.llvm import operands
from opserve_kernels.backends.llvm.copying import ENDLESS
from opserve_kernels.backends.llvm.jit import MachineCode, host_features, host_registers
from opserve_kernels.backends.llvm.microkernel import (
    HEIGHTS,
    STREAMED_TERMS,
    TALL,
    Sweep,
    name_of,
    render_microkernels,
)
from opserve_kernels.backends.llvm.native import WORD, fields_of
from opserve_kernels.backends.llvm.product import (
    CHAIN,
    FEW_ROWS,
    RESIDENT,
    WIDEST_PANEL,
    Grid,
    Left,
    Matrices,
    Microkernels,
    Panels,
    Prefetching,
    ProductTiles,
    Right,
    Strip,
    Sums,
    Width,
)
from opserve_kernels.backends.llvm.tiling import Packer, compile_kernel, whole_vectors
from opserve_kernels.backends.llvm.vectors import CACHE_LINE
from opserve_kernels.compiler.tasks import Access, Pass, Tiled
from opserve_kernels.dtypes import ITEM_BYTES
from opserve_kernels.ir.formats import Body, Format
from opserve_kernels.ir.formula.kernel import conversion, trace
from opserve_kernels.ir.steps import Product
from opserve_kernels.ir.tensor import Storage, Tensor

TILE_ROWS, TILE_COLUMNS = 384, 256
WINDOWS_TILE = 192, 64  # a convolution has few columns, and small tiles even out the threads
NARROW_PANELS_TILE = 96, 64  # its rows and sums stay in a second-level cache of 512 KiB
# With few rows, the right operand is used too little to be worth packing. It is streamed from where
# it lies, a few long rows at a time.
STREAMED_COLUMNS = 4096
FEW_STRIPS = 4  # up to this, a tile is small at any width
TILE_FLOPS = 1e9  # bounds the time between pauses
SHARED_FLOPS = 1e6  # a smaller tile is not worth a thread
FLOPS_PER_NANOSECOND = 80

Tile = tuple[int, int]  # its rows and columns
NO_PREFETCHING = Prefetching(0, 0, 0)

_compiled = functools.cache(
    MachineCode
)  # formats that differ only in the left operand share theirs


@functools.cache
def _body(format: Format) -> Body:
    features = set(host_features().split(","))
    return next(body for body in format.bodies if body.features <= features)


@functools.cache
def compile_microkernels(format: Format, is_listed: bool = False) -> Microkernels:
    compile_kernel(trace(conversion(format.sum, format.result)))  # which some shapes need
    registers = host_registers()
    code = _compiled(render_microkernels(format, _body(format), registers, is_listed))
    lanes = registers.vector_bytes // ITEM_BYTES[format.sum]
    widths = [
        Width(width * lanes, [Strip(h, code.address(name_of(h, width))) for h in HEIGHTS])
        for width in registers.widths
    ]
    others = code.address("turning"), code.address("streaming")
    return Microkernels(len(widths) - 1, widths, *others, format.precision == "bfloat16")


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


def prefetching_for(step: Product, b: Matrices, panels: Panels, rows: int) -> Prefetching:
    """For tiles of so many rows."""
    item, kernel_columns = b.item, compile_microkernels(step.format).widths[0].columns
    row_bytes, chain = panels.columns * item, min(step.reads[0].shape[-1], CHAIN)
    if b.period > 1 or b.along.rank > 1:  # windows overlap, so they are in the cache already
        return NO_PREFETCHING
    if b.step != item:  # each strip fetches one column
        return Prefetching(panels.columns * (b.row == item), item, b.step)
    if b.row == row_bytes:  # a packed panel is contiguous, and each strip fetches a part of it
        strips = -(-rows // TALL) * (panels.columns // kernel_columns)
        share = -(-row_bytes // strips)
        return Prefetching(strips, share, share * chain)
    jump = max(CACHE_LINE, min(kernel_columns * item, 2 * CACHE_LINE))
    return Prefetching(row_bytes // jump + 1, b.row, jump)


def _copy(source: Access, target: Access, size: int) -> Pass:
    return Pass(conversion(source.storage.dtype, target.storage.dtype), size, (source,), (target,))


def _scratch_only(dtype: str, size: int) -> Access:
    return Access(Storage(0, dtype, size), 0, ((size, 1),))


def _is_staged(format: Format) -> bool:
    """Whether the left operand is copied first, to convert it."""
    return format.left != _body(format).operands


def _left(
    packer: Packer, step: Product, windows: Access | None, rows: int, is_copied: bool
) -> Left:
    if windows:
        a = operands.unfolded(packer, windows, step.reads[0].shape)
        return Left(a, 0, 0, 0, [], packer.reserve((CHAIN + rows) * WORD))
    a = operands.strided(packer, step.reads[0])
    if not (_is_staged(step.format) or is_copied):
        return Left(a, 0, a.row, a.step, [], 0)
    left, dtype = step.reads[0], _body(step.format).operands
    staged, chain = _scratch_only(dtype, left.size), min(whole_vectors(left.shape[-1]), CHAIN)
    pitch = chain + 16  # so that the rows fall in different sets of the cache
    place = packer.add_local(staged.storage, rows, pitch)
    widening = [_copy(Access.of(left), staged, left.size)] * _is_staged(step.format)
    calls = [packer.call(copy, left.shape[-1], (rows, chain)) for copy in widening]
    return Left(a, place, pitch * ITEM_BYTES[dtype], ITEM_BYTES[dtype], calls, 0)


def _is_written_directly(packer: Packer, step: Product, out: Matrices) -> bool:
    """Microkernels write whole vectors of sums, so those must fit the result's rows."""
    widths = [width.columns for width in compile_microkernels(step.format).widths]
    fits = operands.is_padded(packer, step.out) or step.out.shape[-1] % widths[0] in [0, *widths]
    return fits and step.format.result == step.format.sum and out.step == out.item


def _sums(packer: Packer, step: Product, epilogue: Sequence[Pass], tile: Tile) -> Sums:
    result, item = step.out, ITEM_BYTES[step.format.sum]
    out = operands.ABSENT if epilogue else operands.strided(packer, result)
    passes = list(epilogue)
    if epilogue:
        place = packer.add_local(result.storage, *tile)
    if not epilogue and _is_written_directly(packer, step, out):
        place = packer.reserve(math.prod(tile) * item)
    elif not epilogue or step.format.result != step.format.sum:
        unrounded = _scratch_only(step.format.sum, result.size)
        place = packer.add_local(unrounded.storage, *tile)
        passes.insert(0, _copy(unrounded, Access.of(result), result.size))
    calls = [packer.call(task, result.shape[-1], tile) for task in passes]
    return Sums(item, place, tile[1] * item, out, len(calls), calls)


def describe_product(
    packer: Packer,
    step: Product,
    epilogue: Sequence[Pass],
    tile: Tile,
    right: Right,
    chains: int = 0,
    windows: Access | None = None,
    copies_left: bool = False,
) -> ProductTiles:
    (rows, columns), terms = step.out.shape[-2:], step.reads[0].shape[-1]
    grid = Grid(rows, columns, terms, *tile, -(-rows // tile[0]), -(-columns // tile[1]))
    sweep = packer.reserve(WORD * len(fields_of(Sweep)))
    sums = _sums(packer, step, epilogue, tile)
    # The rest of the memory is needed only before the epilogue, which may stage its arrays there.
    if right.panels.sweep_terms < CHAIN:
        chains = packer.reserve(tile[0] * sums.row)
    left = _left(packer, step, windows, tile[0], copies_left)
    kernels = compile_microkernels(step.format, bool(windows))
    return ProductTiles(grid, kernels, left, right, sums, sweep, chains)


def describe_right(
    packer: Packer, step: Product, b: Matrices, panels: Panels, prefetching: Prefetching
) -> Right:
    chain = min(step.reads[0].shape[-1], CHAIN)
    return Right(b, panels, prefetching, packer.reserve(chain * panels.columns * b.item))


def packed_panels(step: Product) -> Panels:
    """Those of a right operand that has been packed whole."""
    width, right = host_registers().panel_columns, step.reads[1]
    return Panels(width, right.shape[-2] * width * ITEM_BYTES[right.dtype], ENDLESS, CHAIN, False)


def plain_panels(b: Matrices, ready_columns: int = 0, *, are_turned: bool = False) -> Panels:
    width = host_registers().panel_columns
    return Panels(width, width * b.step, ready_columns, CHAIN, are_turned)


def _unfolded(task: Tiled, operand: Tensor) -> Access | None:
    """The view that stands for an operand whose copy is never made."""
    copy = task.unfolding
    return copy.sources[0] if copy and copy.results[0].storage == operand.storage else None


def _path(packer: Packer, task: Tiled, step: Product) -> tuple[Matrices, Panels, int]:
    """How the right operand is read, and the most columns in a tile. Each way lists all that it
    needs, and the last needs nothing."""
    (left, right), (rows, columns) = step.reads, step.out.shape[-2:]
    if windows := _unfolded(task, right):
        b = operands.unfolded(packer, windows, right.shape)
        return b, plain_panels(b), TILE_COLUMNS
    if address := packer.packed_weights.get(step.out):
        return operands.packed(packer, RESIDENT, address, right), packed_panels(step), TILE_COLUMNS
    b = operands.strided(packer, right)
    has_strides = not task.unfolding
    if has_strides and rows <= TALL and b.step == b.item:
        # Wider panels take fewer turns of the loop. A last one that is not whole is packed.
        ready = columns - columns % WIDEST_PANEL
        panels = Panels(WIDEST_PANEL, WIDEST_PANEL * b.item, ready, STREAMED_TERMS, False)
        return b, panels, STREAMED_COLUMNS
    # The turning microkernel reads each row's and each column's terms as neighbours.
    has_plain_rows = _is_staged(step.format) or left.shape[-1] == 1 or left.strides[-1] == 1
    if has_strides and has_plain_rows and rows <= FEW_ROWS and b.row == b.item:
        return b, plain_panels(b, are_turned=True), WIDEST_PANEL
    return b, plain_panels(b), TILE_COLUMNS


def _copies_left(step: Product, b: Matrices, panels: Panels) -> bool:
    """Whether a strided left operand is copied to short rows first. Each panel reads it again, and
    only the widest have enough fmas to hide the cache's misses. A transposed one misses at every
    term, and rows that are a multiple of 4 KiB apart evict one another."""
    left, columns = step.reads[0], step.out.shape[-1]
    (rows, terms), (down, along) = left.shape[-2:], left.strides[-2:]
    has_narrow_panels = panels.columns < min(columns, WIDEST_PANEL)
    is_transposed, is_crowded = down == 1 and along > 1, down * ITEM_BYTES[left.dtype] % 4096 == 0
    has_wide_tiles = b.slot != RESIDENT and columns > TILE_COLUMNS
    misses = is_transposed or (is_crowded and has_wide_tiles)
    return misses and has_narrow_panels and min(rows, terms) > TALL


def _weights_tile(step: Product, panels: Panels, *, has_windows: bool) -> Tile:
    """The largest for a packed weight. Its products copy nothing, so small tiles cost no more."""
    otherwise = WINDOWS_TILE if has_windows else (TILE_ROWS, TILE_COLUMNS)
    is_tall = step.out.shape[-2] > FEW_STRIPS * TALL
    return NARROW_PANELS_TILE if is_tall and panels.columns < WIDEST_PANEL else otherwise


def product_tiles(packer: Packer, task: Tiled, threads: int) -> tuple[ProductTiles, int]:
    """The record of a product that is a task of its own, and its number of tiles."""
    step = task.product
    assert step is not None
    b, panels, most_columns = _path(packer, task, step)
    windows = _unfolded(task, step.reads[0])
    copies_left = not windows and _copies_left(step, b, panels)
    most = TILE_ROWS, most_columns * (1 + copies_left)  # a wider tile makes fewer copies
    if b.slot == RESIDENT and not copies_left:
        most = _weights_tile(step, panels, has_windows=bool(windows))
    tile = _tile_shape(step, most, threads)
    right = describe_right(packer, step, b, panels, prefetching_for(step, b, panels, tile[0]))
    record = describe_product(packer, step, task.passes, tile, right, 0, windows, copies_left)
    blocks = record.grid.row_blocks * record.grid.column_blocks
    return record, math.prod(step.out.shape[:-2]) * blocks
