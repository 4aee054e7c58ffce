"""The inner loop of a matrix product: a few rows by a few vectors of sums, kept in registers.

Each sum is one chain of its terms in order of k, so the vector width and the tile change no bit.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opserve_kernels.backends.llvm import bfloat16
from opserve_kernels.backends.llvm.native import fields_of
from opserve_kernels.backends.llvm.vectors import CACHE_LINE, TYPES, transposed
from opserve_kernels.dtypes import ITEM_BYTES
from opserve_kernels.ir.formats import Body, Format

HEIGHTS = (6, 5, 4, 3, 2, 1)
TALL = HEIGHTS[0]
WIDE = 4  # the vectors across the widest tile
STREAMED_TERMS = 8  # the rows of a right operand that are read at once, if it is not packed


@dataclass(slots=True)
class Sweep:
    """Some terms of a panel of sums. Microkernels take it down the rows, a strip at a time."""

    a: int  # the left operand, in the dtype that the format's body takes
    a_row: int  # for `listed` microkernels, these two are the addresses of lists of offsets
    a_step: int
    b: int  # the right operand, as it is stored. Its rows are contiguous.
    b_row: int
    terms: int
    start: int  # where the chains have got to, or 0 to begin them
    earlier: int  # the sums of earlier chains, to which these are added, or 0
    sums_row: int  # the stride of both
    out: int
    out_row: int


_SUMS = {"start": "sums_row", "earlier": "sums_row", "out": "out_row"}  # and their strides
PARAMETERS = (
    "sweep",
    "row",  # the strip's first
    "across",  # the panel's offset in a row of sums
    "ahead",  # something to fetch into the cache meanwhile, a step further for each term
    "ahead_step",
)
# `b_step` is the stride between the right operand's columns, and `ahead` an offset along each.
TURNING_PARAMETERS = ("a", "b", "b_step", "terms", "earlier", "out", "ahead")
STREAMING_PARAMETERS = ("sweep", "row", "across", "columns")


class Registers(NamedTuple):
    vector_bytes: int
    vectors: int

    @property
    def widths(self) -> tuple[int, ...]:
        """The vectors across a tile. Six rows of the widest leave registers for the operands."""
        return (WIDE, 2, 1) if self.vectors >= 32 else (2, 1)

    @property
    def panel_columns(self) -> int:
        """A right operand is packed in panels as wide as the widest float32 tile.

        A tile that read only part of each row of its panel could use only part of the cache's sets.
        """
        return self.widths[0] * self.vector_bytes // ITEM_BYTES["float32"]


def name_of(height: int, width: int) -> str:
    return f"tile{height}x{width}"


def _words(names: Sequence[str]) -> str:
    return ", ".join(f"i64 %{name}" for name in names)


def load_widened(name: str, dtype: str, wide: str, lanes: int) -> list[str]:
    """From NAME.at."""
    stored = f"<{lanes} x {TYPES[dtype]}>"
    if dtype == wide:
        return [f"{name} = load {stored}, ptr {name}.at, align 1"]
    widening = bfloat16.widening(lanes).format(f"{name}.stored", v=name).splitlines()
    if dtype == "float16":
        widening = [f"{name} = fpext {stored} {name}.stored to <{lanes} x float>"]
    return [f"{name}.stored = load {stored}, ptr {name}.at, align 1", *widening]


def load_spread(name: str, dtype: str, lanes: int) -> list[str]:
    """The element at NAME.at, in every lane."""
    once = f"<1 x {TYPES[dtype]}>"
    return [
        f"{name}.once = load {once}, ptr {name}.at, align 1",
        f"{name} = shufflevector {once} {name}.once, {once} poison, "
        f"<{lanes} x i32> zeroinitializer",
    ]


def prefetch(address: str) -> str:
    return f"call void @llvm.prefetch.p0(ptr {address}, i32 0, i32 2, i32 1)"


def _entry() -> list[str]:
    """Reads the sweep, and finds the strip's part of each array of sums."""
    lines = ["%sweep.p = inttoptr i64 %sweep to ptr"]
    for word, name in enumerate(fields_of(Sweep)):
        lines += [
            f"%{name}.field = getelementptr i64, ptr %sweep.p, i64 {word}",
            f"%{name} = load i64, ptr %{name}.field",
        ]
    for name, stride in _SUMS.items():
        lines += [
            f"%{name}.down = mul i64 %row, %{stride}",
            f"%{name}.by = add i64 %{name}.down, %across",
            f"%{name}.first = add i64 %{name}, %{name}.by",
            f"%{name}.p = inttoptr i64 %{name}.first to ptr",
        ]
    return lines + [f"%{name}.p = inttoptr i64 %{name} to ptr" for name in ("a", "b")]


def _left_rows(height: int, is_listed: bool) -> list[str]:
    """Makes %a0 and so on, where the strip's rows start."""
    lines = [f"%{name}.p = inttoptr i64 %{name} to ptr" for name in ("a_row", "a_step")]
    for row in range(height):
        name = f"%a{row}"
        lines.append(f"{name}.number = add i64 %row, {row}")
        if is_listed:
            lines.append(f"{name}.item = getelementptr i64, ptr %a_row.p, i64 {name}.number")
            lines.append(f"{name}.by = load i64, ptr {name}.item")
        else:
            lines.append(f"{name}.by = mul i64 %a_row, {name}.number")
        lines.append(f"{name}.start = getelementptr i8, ptr %a.p, i64 {name}.by")
        # Unless it is frozen, LLVM finds each row from the one before, in every turn of the loop.
        lines.append(f"{name} = freeze ptr {name}.start")
    return [
        *lines,
        # If the left operand's columns are contiguous, the next strip's last row is all it lacks.
        "%by.columns = icmp slt i64 %a_row, %a_step",
        f"%next.first = select i1 %by.columns, i64 {2 * height - 1}, i64 {height}",
        "%next.start = mul i64 %next.first, %a_row",
        "%next.step = select i1 %by.columns, i64 0, i64 %a_row",
    ]


def _left_term(is_listed: bool) -> list[str]:
    """Makes %along, the present term's offset in each row."""
    if not is_listed:
        return ["%along = phi i64 [0, %entry], [0, %resume], [%along.next, %loop]"]
    return ["%item = getelementptr i64, ptr %a_step.p, i64 %k", "%along = load i64, ptr %item"]


def _prefetches(height: int, width: int, panel_bytes: int, is_listed: bool) -> list[str]:
    """For one term. A low strip has loads to spare, and few turns in which to fetch a panel."""
    lines = []
    for line in range(0, min(panel_bytes, CACHE_LINE * (2 if height > 2 else 4)), CACHE_LINE):
        lines += [f"%line{line} = getelementptr i8, ptr %line, i64 {line}"]
        lines += [prefetch(f"%line{line}")]
    # The largest tile also fetches the next strip's rows of the left operand, each in turn. Smaller
    # ones have too few fmas to hide that. Rows a multiple of 4 KiB apart share a set of the cache,
    # where the fetched rows evict those in use and would halve a narrow tile's speed.
    if (height, width) == (TALL, WIDE) and not is_listed:
        lines += [
            "%next.row = and i64 %k, 7",
            "%next.down = mul i64 %next.row, %next.step",
            "%next.by = add i64 %next.down, %next.start",
            "%next = getelementptr i8, ptr %x0.at, i64 %next.by",
            prefetch("%next"),
        ]
    return lines


def _function(
    format: Format, body: Body, lanes: int, height: int, width: int, is_listed: bool
) -> str:
    item = ITEM_BYTES[format.sum]
    vector, stored = (f"<{lanes} x {TYPES[dtype]}>" for dtype in (format.sum, format.right))
    cells = [(row, column, f"{row}.{column}") for row in range(height) for column in range(width)]
    resume: list[str] = []
    add: list[str] = []
    store: list[str] = []
    loop = []
    for row, column, cell in cells:
        for lines, (name, stride) in zip((resume, add, store), _SUMS.items(), strict=True):
            at = f"%{name}{cell}.at"
            lines += [
                f"{at}.row = mul i64 %{stride}, {row}",
                f"{at}.by = add i64 {at}.row, {column * lanes * item}",
                f"{at} = getelementptr i8, ptr %{name}.p, i64 {at}.by",
            ]
        resume.append(f"%begun{cell} = load {vector}, ptr %start{cell}.at, align 1")
        loop.append(
            f"%old{cell} = phi {vector} [zeroinitializer, %entry], [%begun{cell}, %resume], "
            f"[%new{cell}, %loop]"
        )
        add += [
            f"%earlier{cell} = load {vector}, ptr %earlier{cell}.at, align 1",
            f"%both{cell} = fadd {vector} %earlier{cell}, %new{cell}",
        ]
        store.insert(0, f"%sum{cell} = phi {vector} [%new{cell}, %finish], [%both{cell}, %add]")
        store.append(f"store {vector} %sum{cell}, ptr %out{cell}.at, align 1")
    loop += _left_term(is_listed)
    for column in range(width):
        name = f"%b{column}"
        loop.append(f"{name}.at = getelementptr {stored}, ptr %panel, i64 {column}")
        loop += load_widened(name, format.right, body.operands, lanes)
    for row, column, cell in cells:
        if column == 0:
            loop.append(f"%x{row}.at = getelementptr i8, ptr %a{row}, i64 %along")
            loop += load_spread(f"%x{row}", body.operands, lanes)
        names = {"new": f"%new{cell}", "old": f"%old{cell}", "a": f"%x{row}", "b": f"%b{column}"}
        loop.append(body.text.format(**names, lanes=lanes))
    loop += _prefetches(height, width, width * lanes * ITEM_BYTES[format.right], is_listed)
    newline = "\n  "
    return f"""\
define void @{name_of(height, width)}({_words(PARAMETERS)}) nounwind {{
entry:
  {newline.join(_entry() + _left_rows(height, is_listed))}
  %ahead.p = inttoptr i64 %ahead to ptr
  %is.new = icmp eq i64 %start, 0
  br i1 %is.new, label %loop, label %resume
resume:
  {newline.join(resume)}
  br label %loop
loop:
  %k = phi i64 [0, %entry], [0, %resume], [%k.next, %loop]
  %panel = phi ptr [%b.p, %entry], [%b.p, %resume], [%panel.next, %loop]
  %line = phi ptr [%ahead.p, %entry], [%ahead.p, %resume], [%line.next, %loop]
  {newline.join(loop)}
  %along.next = add i64 %along, %a_step
  %panel.next = getelementptr i8, ptr %panel, i64 %b_row
  %line.next = getelementptr i8, ptr %line, i64 %ahead_step
  %k.next = add nuw i64 %k, 1
  %more = icmp ne i64 %k.next, %terms
  br i1 %more, label %loop, label %finish
finish:
  %is.only = icmp eq i64 %earlier, 0
  br i1 %is.only, label %store, label %add
add:
  {newline.join(add)}
  br label %store
store:
  {newline.join(store)}
  ret void
}}
"""


def _turning_function(format: Format, body: Body, lanes: int) -> str:
    """One row times a vector's worth of columns that each lie contiguous, over whole vectors of
    terms. It transposes them in registers: for one row, packing them would cost more than the sums.
    """
    element, vector = TYPES[body.operands], f"<{lanes} x {TYPES[format.sum]}>"
    loop = [f"%corner = getelementptr {TYPES[format.right]}, ptr %b.p, i64 %k"]
    for column in range(lanes):
        name, previous = f"%b1.{column}", f"%b1.{column - 1}.at" if column else "%corner"
        loop += [
            f"{name}.at = getelementptr i8, ptr {previous}, i64 {'%b_step' if column else 0}",
            f"{name}.ahead = getelementptr i8, ptr {name}.at, i64 %ahead",
            prefetch(f"{name}.ahead"),
            *load_widened(name, format.right, body.operands, lanes),
        ]
    loop += [
        *transposed("%b", element, lanes),
        f"%terms.at = getelementptr {element}, ptr %a.p, i64 %k",
    ]
    for term in range(lanes):
        a, b, old, new = f"%x{term}", f"%b{lanes}.{term}", f"%sum{term}", f"%sum{term + 1}"
        loop += [
            f"{a}.at = getelementptr {element}, ptr %terms.at, i64 {term}",
            *load_spread(a, body.operands, lanes),
            body.text.format(new=new, old=old, a=a, b=b, lanes=lanes),
        ]
    pointers = [f"%{name}.p = inttoptr i64 %{name} to ptr" for name in ("a", "b", "earlier", "out")]
    newline = "\n  "
    return f"""\
define void @turning({_words(TURNING_PARAMETERS)}) nounwind {{
entry:
  {newline.join(pointers)}
  br label %loop
loop:
  %k = phi i64 [0, %entry], [%k.next, %loop]
  %sum0 = phi {vector} [zeroinitializer, %entry], [%sum{lanes}, %loop]
  {newline.join(loop)}
  %k.next = add nuw i64 %k, {lanes}
  %more = icmp ne i64 %k.next, %terms
  br i1 %more, label %loop, label %finish
finish:
  %is.only = icmp eq i64 %earlier, 0
  br i1 %is.only, label %store, label %add
add:
  %old = load {vector}, ptr %earlier.p, align 1
  %both = fadd {vector} %old, %sum{lanes}
  br label %store
store:
  %total = phi {vector} [%sum{lanes}, %finish], [%both, %add]
  store {vector} %total, ptr %out.p, align 1
  ret void
}}
"""


def _streaming_function(format: Format, body: Body) -> str:
    """One row's next few terms, along many columns of a right operand that is read only once. The
    terms stay in registers and the sums in memory, so nothing interrupts the long rows' reading.
    The CPU's own prefetcher follows those better than instructions do."""
    lanes = 2 * CACHE_LINE // ITEM_BYTES[format.sum]
    element, vector = TYPES[format.sum], f"<{lanes} x {TYPES[format.sum]}>"
    entry = [
        *_entry(),
        "%a.down = mul i64 %a_row, %row",
        "%x0.at = getelementptr i8, ptr %a.p, i64 %a.down",
    ]
    loop = [f"%b0.at = getelementptr {TYPES[format.right]}, ptr %b.p, i64 %column"]
    for term in range(STREAMED_TERMS):
        a, b, old, new = f"%x{term}", f"%b{term}", f"%sum{term}", f"%sum{term + 1}"
        entry += load_spread(a, body.operands, lanes)
        entry.append(f"%x{term + 1}.at = getelementptr i8, ptr {a}.at, i64 %a_step")
        loop += load_widened(b, format.right, body.operands, lanes)
        loop.append(body.text.format(new=new, old=old, a=a, b=b, lanes=lanes))
        loop.append(f"%b{term + 1}.at = getelementptr i8, ptr {b}.at, i64 %b_row")
    places = [f"%{name}.at = getelementptr {element}, ptr %{name}.p, i64 %column" for name in _SUMS]
    newline = "\n  "
    return f"""\
define void @streaming({_words(STREAMING_PARAMETERS)}) nounwind {{
entry:
  {newline.join(entry)}
  %is.new = icmp eq i64 %start, 0
  %is.only = icmp eq i64 %earlier, 0
  br label %loop
loop:
  %column = phi i64 [0, %entry], [%column.next, %store]
  {newline.join(places)}
  br i1 %is.new, label %multiply, label %resume
resume:
  %begun = load {vector}, ptr %start.at, align 1
  br label %multiply
multiply:
  %sum0 = phi {vector} [zeroinitializer, %loop], [%begun, %resume]
  {newline.join(loop)}
  br i1 %is.only, label %store, label %add
add:
  %old = load {vector}, ptr %earlier.at, align 1
  %both = fadd {vector} %old, %sum{STREAMED_TERMS}
  br label %store
store:
  %total = phi {vector} [%sum{STREAMED_TERMS}, %multiply], [%both, %add]
  store {vector} %total, ptr %out.at, align 1
  %column.next = add nuw i64 %column, {lanes}
  %more = icmp ne i64 %column.next, %columns
  br i1 %more, label %loop, label %end
end:
  ret void
}}
"""


def render_microkernels(format: Format, body: Body, registers: Registers, is_listed: bool) -> str:
    """Those that are listed look up the offset of each row and term of the left operand. So they
    can read a view with any number of axes, such as a convolution's windows, where it lies."""
    lanes = registers.vector_bytes // ITEM_BYTES[format.sum]
    shapes = ((height, width) for width in registers.widths for height in HEIGHTS)
    tiles = (_function(format, body, lanes, *shape, is_listed) for shape in shapes)
    others = _turning_function(format, body, lanes), _streaming_function(format, body)
    return "\n".join([*tiles, *others])
