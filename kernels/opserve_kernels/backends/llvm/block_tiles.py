"""Lay out a thread's memory for attention, and describe it as the records that `blocks.py` runs."""

from collections import defaultdict
from collections.abc import Sequence

from opserve_kernels.backends.llvm import operands
from opserve_kernels.backends.llvm.blocks import (
    BY_ROWS,
    PASSES,
    SUMMING,
    Blocks,
    ByRows,
    Part,
)
from opserve_kernels.backends.llvm.copying import ENDLESS
from opserve_kernels.backends.llvm.microkernel import TALL
from opserve_kernels.backends.llvm.passes import IN_BLOCK, LOCAL
from opserve_kernels.backends.llvm.product import CHAIN, WIDEST_PANEL, ProductTiles
from opserve_kernels.backends.llvm.product_tiles import (
    NO_PREFETCHING,
    TILE_COLUMNS,
    describe_product,
    describe_right,
    even_parts,
    packed_panels,
    plain_panels,
    prefetching_for,
)
from opserve_kernels.backends.llvm.tiling import Local, Packer
from opserve_kernels.compiler.memory import overwritten
from opserve_kernels.compiler.tasks import Blocked, Pass, Tiled, reads_of, writes_of
from opserve_kernels.dtypes import ITEM_BYTES
from opserve_kernels.ir.formula.kernel import LANES
from opserve_kernels.ir.steps import Product

# A block's scores should stay in the second-level cache. But each block reads all the keys and
# values, so it needs some rows however long they are.
BLOCK_ELEMENTS, LEAST_ROWS, MOST_ROWS = 1 << 15, 24, 132


def _whole_panels(columns: int) -> int:
    return columns + -columns % WIDEST_PANEL


def _block_rows(task: Blocked, span: int, threads: int) -> int:
    keys = max(storage.size for storage in writes_of(task.parts[0])) // (task.matrices * task.rows)
    most = min(MOST_ROWS, max(LEAST_ROWS, BLOCK_ELEMENTS // keys))
    blocks = max(-(-span // most), 1 if task.summing else -(-threads // task.matrices))
    return min(span, even_parts(span, blocks, TALL))


def _place_locals(packer: Packer, task: Blocked, block_rows: int) -> None:
    """Each takes the memory of one that is no longer needed, if there is one of its size."""
    last_use = {s: number for number, part in enumerate(task.parts) for s in reads_of(part)}
    rows, free = task.matrices * task.rows, defaultdict[tuple[str, int], list[Local]](list)
    for number, part in enumerate(task.parts):
        dying = {storage for storage in task.locals if last_use.get(storage) == number}
        # A kernel writes whole vectors. With one element for each row, that reaches later rows.
        heirs = overwritten(part, {storage for storage in dying if storage.size > rows})
        for old, new in heirs.items():
            if new in task.locals:
                packer.locals[new] = packer.locals[old]
                dying.remove(old)
        for storage in writes_of(part):
            if storage not in task.locals or storage in packer.locals:
                continue
            if spare := free[storage[1:]]:
                packer.locals[storage] = spare.pop()
                continue
            pitch = storage.size // rows
            if pitch > 1:  # the extra line puts long rows in different sets of the cache
                pitch = _whole_panels(pitch) + LANES * (pitch >= 256)
            nbytes = (block_rows * pitch + LANES) * ITEM_BYTES[storage.dtype]
            packer.locals[storage] = Local(IN_BLOCK, packer.reserve(nbytes), pitch)
        for storage in sorted(dying):
            free[storage[1:]].append(packer.locals[storage])


def _product_in(part: Pass | Tiled | Product) -> Product | None:
    return part.product if isinstance(part, Tiled) else None if isinstance(part, Pass) else part


def _kept_bytes(task: Blocked, product: Product) -> int:
    """What a product keeps from block to block: its unfinished chains, or its right operand."""
    kept = product.out if product.out.storage in task.summing else product.reads[1]
    return kept.shape[-2] * _whole_panels(kept.shape[-1]) * ITEM_BYTES[kept.dtype]


def _summing(packer: Packer, step: Product, chains: int) -> ProductTiles:
    b, (rows, columns) = operands.strided(packer, step.reads[1]), step.out.shape[-2:]
    panels = plain_panels(b, ENDLESS if operands.is_padded(packer, step.reads[1]) else 0)
    right = describe_right(packer, step, b, panels, NO_PREFETCHING)
    return describe_product(packer, step, (), (rows, _whole_panels(columns)), right, chains)


def _by_rows(
    packer: Packer, step: Product, epilogue: Sequence[Pass], packed: int, rows: int
) -> ByRows:
    b, panels = operands.packed(packer, LOCAL, packed, step.reads[1]), packed_panels(step)
    source = operands.strided(packer, step.reads[1])
    right = describe_right(packer, step, b, panels, prefetching_for(step, b, panels, rows))
    tile = rows, min(_whole_panels(step.out.shape[-1]), TILE_COLUMNS)
    return ByRows(describe_product(packer, step, epilogue, tile, right), source)


def _part(
    packer: Packer, task: Blocked, part: Pass | Tiled | Product, kept: int, block_rows: int
) -> Part:
    passes = part.passes if isinstance(part, Tiled) else (part,) if isinstance(part, Pass) else ()
    if not (product := _product_in(part)):
        local = part.locals if isinstance(part, Tiled) else ()
        return Part(PASSES, packer.tiles(passes, task.matrices * task.rows, local))
    if product.out.storage in task.summing:
        return Part(SUMMING, _summing(packer, product, kept))
    return Part(BY_ROWS, _by_rows(packer, product, passes, kept, block_rows))


def block_tiles(packer: Packer, task: Blocked, threads: int) -> list[tuple[Blocks, int]]:
    """Records that must run in order, each with its number of pieces."""
    span = min(task.rows, CHAIN) if task.summing else task.rows
    block_rows = _block_rows(task, span, threads)
    _place_locals(packer, task, block_rows)
    products = map(_product_in, task.parts)
    kept = [packer.reserve(_kept_bytes(task, product)) if product else 0 for product in products]
    parts = []
    for part, place in zip(task.parts, kept, strict=True):
        with packer.part_of_task():
            parts.append(_part(packer, task, part, place, block_rows))
    piece_rows = span if task.summing else block_rows
    pieces = -(-span // piece_rows)
    shape = (block_rows, piece_rows, pieces, len(parts), parts)
    return [
        (Blocks(task.rows, first, min(first + span, task.rows), *shape), task.matrices * pieces)
        for first in range(0, task.rows, span)
    ]
