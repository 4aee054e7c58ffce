"""The frame of every kernel: a loop over rows, a loop along each, and the streams they walk."""

from opserve_kernels.backends.llvm.vectors import TYPES
from opserve_kernels.ir.formula.kernel import LANES

_STREAM_FIELDS = (("address", "ptr"), ("row", "i64"), ("step", "i64"))  # a `passes.Stream`
_STREAM_WORDS = 4


class Loops:
    """Lines of IR, by where they go. `%r` counts the rows, and `%i` the elements along one."""

    def __init__(self) -> None:
        self.setup: list[str] = []
        self.row_start: list[str] = []
        self.phis: list[str] = []  # each has a value from %row and one from %turn.end
        self.turn = ["%position = add i64 %row.first, %i"]
        self.block = "turn"  # the label of the turn's latest block
        self.row_end: list[str] = []

    def stream(self, number: int) -> str:
        """Makes NAME.start, the present row's first element, and NAME.step. Returns NAME."""
        name = f"%stream{number}"
        for word, (field, kind) in enumerate(_STREAM_FIELDS, _STREAM_WORDS * number):
            self.setup += [
                f"{name}.{field}.at = getelementptr i64, ptr %streams, i64 {word}",
                f"{name}.{field} = load {kind}, ptr {name}.{field}.at",
            ]
        self.row_start += [
            f"{name}.down = mul i64 {name}.row, %r",
            f"{name}.start = getelementptr i8, ptr {name}.address, i64 {name}.down",
        ]
        return name

    def walk(self, number: int) -> str:
        """Like `stream`, and makes NAME.at, which moves by the stream's step at each turn."""
        name = self.stream(number)
        self.phis.append(f"{name}.at = phi ptr [{name}.start, %row], [{name}.next, %turn.end]")
        self.turn.append(f"{name}.next = getelementptr i8, ptr {name}.at, i64 {name}.step")
        return name

    def element(self, number: int, dtype: str) -> str:
        """The address of element %i, in a stream that is contiguous."""
        name = self.stream(number)
        self.turn.append(f"{name}.at = getelementptr {TYPES[dtype]}, ptr {name}.start, i64 %i")
        return f"{name}.at"

    def scalar(self, slot: int, element: str) -> str:
        name = f"%scalar{slot}"
        self.setup += [
            f"{name}.slot = getelementptr i64, ptr %scalars, i64 {slot}",
            f"{name} = load {element}, ptr {name}.slot",
        ]
        return name

    def text(self) -> str:
        newline = "\n  "
        return f"""\
; Computes %rows rows of %columns elements, each rounded up to a multiple of {LANES}. The first
; is element %first of the whole tensor, whose rows are %length long. Each tensor operand, result
; and total has four words in %streams: its address, the bytes from row to row and from vector to
; vector, and one that is not read. Scalars take 8 bytes each. %uncached asks for results to bypass
; the cache.
define void @kernel(ptr %streams, ptr %scalars, i64 %rows, i64 %columns, i64 %first, i64 %length,
                    i64 %uncached) nounwind {{
setup:
  %bypasses = icmp ne i64 %uncached, 0
  {newline.join(self.setup)}
  br label %row
row:
  %r = phi i64 [0, %setup], [%r.next, %row.end]
  %is.first = icmp eq i64 %r, 0
  %skipped = mul i64 %r, %length
  %row.first = add i64 %first, %skipped
  {newline.join(self.row_start)}
  br label %turn
turn:
  %i = phi i64 [0, %row], [%i.next, %turn.end]
  {newline.join(self.phis + self.turn)}
  br label %turn.end
turn.end:
  %i.next = add i64 %i, {LANES}
  %more = icmp ult i64 %i.next, %columns
  br i1 %more, label %turn, label %row.end
row.end:
  {newline.join(self.row_end)}
  %r.next = add i64 %r, 1
  %more.rows = icmp ult i64 %r.next, %rows
  br i1 %more.rows, label %row, label %done
done:
  ret void
}}
"""
