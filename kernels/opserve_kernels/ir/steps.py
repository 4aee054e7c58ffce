"""The few kinds of step that every op lowers to. Each but `Alias` fills a storage of its own."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opserve_kernels.dtypes import HostArray, Shape
from opserve_kernels.ir.attending import Attention, Backward, Gives, HeadAxes
from opserve_kernels.ir.formats import Format
from opserve_kernels.ir.formula.expr import Formula
from opserve_kernels.ir.formula.kernel import Reducer
from opserve_kernels.ir.parameter import Parameter
from opserve_kernels.ir.tensor import Tensor

Region = tuple[range, ...]  # the indices on each axis


class Constant(NamedTuple):
    """Values that are known when the steps are recorded. They reach a run as one more input."""

    out: Tensor
    reads: tuple[()]
    values: HostArray  # flat and contiguous


class Map(NamedTuple):
    """A formula applied to each element. Its tensors are broadcast to the result's shape."""

    out: Tensor
    reads: tuple[Tensor, ...]
    formula: Formula
    arguments: tuple[Tensor | Parameter, ...]


class Reduce(NamedTuple):
    """Combines neighbouring axes, which the result keeps with size 1."""

    out: Tensor
    reads: tuple[Tensor]
    reducer: Reducer
    axes: range


class Product(NamedTuple):
    """[..., M, K] times [..., K, N], with the same leading axes."""

    out: Tensor
    reads: tuple[Tensor, Tensor]
    format: Format  # whose dtypes the three have

    @property
    def flops(self) -> int:
        return 2 * self.out.size * self.reads[0].shape[-1]


class Gather(NamedTuple):
    """out[a, j, b] = source[a, index[a, j, b], b]. A negative index counts from the end, and one
    that is still out of range is taken as the nearest that is not."""

    out: Tensor
    reads: tuple[Tensor, Tensor]  # source and index


class Scatter(NamedTuple):
    """From zeros, out[a, index[a, j, b], b] += updates[a, j, b], in order of j. Indices are read as
    `Gather` reads them."""

    out: Tensor
    reads: tuple[Tensor, Tensor]  # updates and index


class WriteRows(NamedTuple):
    """The table, with out[a, index[j], b] = rows[a, j, b] in order of j. An index that is negative
    or too large is skipped. A plan may give the result the table's memory, and then copies nothing.
    """

    out: Tensor
    reads: tuple[Tensor, Tensor, Tensor]  # a whole table, rows, and the index expanded like them


class TopK(NamedTuple):
    """The indices of each row's largest int64 keys, largest first. On a tie the lower is first."""

    out: Tensor  # [rows, k]
    reads: tuple[Tensor]  # [rows, keys]


class Attend(NamedTuple):
    """Attention over sequences whose lengths are data, or one of its gradients."""

    out: Tensor
    reads: tuple[Tensor, ...]  # every tensor of the last two fields
    gives: Gives
    attention: Attention
    backward: Backward | None  # for a gradient

    @property
    def by_heads(self) -> list[tuple[Tensor | None, HeadAxes]]:
        """The result and every possible operand, each seen as [batch, rows, heads, size]."""
        attention, sequences = self.attention, self.attention.sequences
        upstream, *by_row = self.backward or [None] * 4
        return [
            *((tensor, (0, 1, 2, 3)) for tensor in (self.out, *attention[:3])),
            *((starts, (None, 0, None, None)) for starts in sequences[:2]),
            (sequences.pages, (None, 0, 1, None)),
            (attention.bias, (None, None, 0, 1)),
            (attention.mask, (0, 2, 1, 3)),
            (upstream, (0, 1, 2, 3)),
            *((tensor, (0, 1, 2, None)) for tensor in by_row),
        ]

    @property
    def flops(self) -> int:
        """At most. A gradient has three products, and the others two."""
        sizes = self.attention.key.shape[3], self.attention.value.shape[3]
        return 2 * self.attention.pairs * (sum(sizes) + max(sizes) * bool(self.backward))


class Assemble(NamedTuple):
    """Copies each tensor into its region of the result, which is 0 elsewhere."""

    out: Tensor
    reads: tuple[Tensor, ...]
    regions: tuple[Region, ...]


class Check(NamedTuple):
    """Fails the run if a tensor has a bad element: an index that is out of range, or a NaN."""

    out: Tensor  # the tensor that it guards: the check runs only if that is needed
    # the first bad element's index (the element count if none), and its value
    reads: tuple[Tensor, Tensor]
    shape: Shape  # of the tensor that is checked
    expected: str  # the start of the message
    finds_nans: bool = False


class Alias(NamedTuple):
    """A view, or a result whose gradient is declared. It computes nothing."""

    out: Tensor
    reads: tuple[Tensor, ...]
    gradients: Callable[[Tensor], Sequence[Tensor]]  # of `reads`, given that of `out`


Step = (
    Constant
    | Map
    | Reduce
    | Product
    | Attend
    | Gather
    | Scatter
    | WriteRows
    | TopK
    | Assemble
    | Check
    | Alias
)
