"""The few kinds of step that every op lowers to. Each but `Alias` fills a storage of its own."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from opserve_kernels.dtypes import HostArray, Shape
from opserve_kernels.ir.formula.expr import Formula
from opserve_kernels.ir.formula.kernel import Reducer
from opserve_kernels.ir.tensor import Tensor

Region = tuple[range, ...]  # the indices on each axis


class Parameter(NamedTuple):
    """A formula's argument that is no tensor. It is read from the attributes on every run."""

    kind: Literal["scalar", "draws", "position"]
    dtype: str | None  # None: the type that the formula's result is computed in
    node: int
    read: Callable[[Any], Any]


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


class TopK(NamedTuple):
    """The indices of each row's largest int64 keys, largest first. On a tie the lower is first."""

    out: Tensor  # [rows, k]
    reads: tuple[Tensor]  # [rows, keys]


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


Step = Constant | Map | Reduce | Product | Gather | Scatter | TopK | Assemble | Check | Alias
