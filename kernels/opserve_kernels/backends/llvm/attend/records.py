"""What the native loops of an `Attend` step read."""

from dataclasses import dataclass

from opserve_kernels.backends.llvm.microkernel import Sweep
from opserve_kernels.backends.llvm.native import inlined
from opserve_kernels.backends.llvm.passes import Thread
from opserve_kernels.backends.llvm.product import Microkernels

OUT, NORMALISER, QUERY_GRAD, KEY_GRAD, VALUE_GRAD, BIAS_GRAD = range(6)  # in the order of `Gives`
ABSENT = -1  # in place of a slot


@dataclass(slots=True)
class Heads:
    """A tensor of [batch, rows, heads, size]. Its strides are in bytes."""

    slot: int
    offset: int
    item: int
    size: int
    matrix: int
    row: int
    head: int
    step: int


@dataclass(slots=True)
class Formula:
    kernel: int
    scalars: int  # the offset of its own


@dataclass(slots=True)
class Formulas:
    logits: Formula  # for a gradient, this gives all that the last product takes
    peaks: Formula
    weights: Formula
    totals: Formula
    rescale: Formula
    finish: Formula


@dataclass(slots=True)
class Attending:
    code: int  # the address of `run_attend`, which is compiled only once it is needed
    gives: int
    out: Heads
    query: Heads
    key: Heads
    value: Heads
    query_starts: Heads
    key_starts: Heads
    pages: Heads
    bias: Heads
    mask: Heads
    upstream: Heads
    peak: Heads
    share: Heads
    overlap: Heads
    item: int  # of the working type
    hidden: int  # the bits of -∞
    query_rows: int
    key_rows: int
    heads: int
    group: int  # the heads that share their keys
    sequences: int
    longest: int
    page_rows: int
    last_page: int
    before: int
    after: int
    piece_rows: int
    piece_heads: int
    row_pieces: int
    stored: Microkernels  # for keys and values
    working: Microkernels
    turning: list[int]  # the addresses of `turning_kernels`
    formulas: Formulas
    tile: int  # these are places in scratch memory
    sweep: int
    buffers: int
    places: list[int]  # of each of the `Buffers`
    sums_row: int  # the stride of the queries, upstreams and sums there
    scores_row: int  # and of the scores, pulls and masks


@dataclass(slots=True)
class Buffers:
    """Addresses in one thread's scratch memory."""

    panel: int
    line: int
    queries: int
    upstreams: int
    sums: int
    scores: int
    pulls: int
    masks: int
    peaks: int  # each of the rest has one element for each row of a tile
    totals: int
    block_values: int
    bases: int
    decays: int


@dataclass(slots=True)
class Tile:
    """Where a thread has got to. It lies in scratch memory."""

    thread: Thread
    task: Attending
    buffers: Buffers
    sweep: Sweep
    matrix: int
    sequence: int
    shared_head: int
    head: int  # the first of the tile's
    heads: int
    row: int  # of the first query
    queries: int
    position: int  # of the first query, among the keys
    key_start: int
    key_count: int  # of the sequence
    first_key: int  # a position
    keys: int
    ahead0: int  # the places in four quarters of a block that are being fetched
    ahead1: int
    ahead2: int
    ahead3: int
    streams: int  # how many the next formula has been given


@inlined
def element_at(tile: Tile, tensor: Heads, row: int, head: int) -> int:
    start = tile.thread.slots[tensor.slot] + tensor.offset + tile.matrix * tensor.matrix
    return start + row * tensor.row + head * tensor.head
