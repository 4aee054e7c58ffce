"""The few kinds of step that every op lowers to, and the builder that ops lower with."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from opserve_kernels.dtypes import HALVES, MAX_RANK, Shape, Spec, working_dtype
from opserve_kernels.errors import OpError
from opserve_kernels.formula.expr import Formula, identity

AttrsT = TypeVar("AttrsT")
Reduction = Literal["sum", "max", "argmax"]


class Tensor(NamedTuple):
    """A value that will exist when the steps run. Reshaped views share their `id`."""

    id: int
    dtype: str
    shape: Shape

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype, self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def reshape(self, shape: Sequence[int]) -> "Tensor":
        return Tensor(self.id, self.dtype, tuple(shape))


class Parameter(NamedTuple):
    """A formula's argument that is no tensor. It is read from the attributes on every run."""

    kind: Literal["scalar", "draws", "position"]
    dtype: str | None  # None: the type that the formula's result is computed in
    node: int
    read: Callable[[Any], Any]


class Map(NamedTuple):
    out: Tensor
    formula: Formula
    arguments: tuple[Tensor | Parameter, ...]

    @property
    def reads(self) -> tuple[Tensor, ...]:
        return tuple(argument for argument in self.arguments if isinstance(argument, Tensor))


class Matmul(NamedTuple):
    out: Tensor
    reads: tuple[Tensor, Tensor]  # matrices as stored
    transposed: tuple[bool, bool]

    @property
    def inner(self) -> int:
        return self.reads[0].shape[0 if self.transposed[0] else 1]


class Reduce(NamedTuple):
    out: Tensor  # the reduced axes have size 1; sums are float64
    reads: tuple[Tensor]
    reduction: Reduction
    axes: tuple[int, ...]


class CheckIndices(NamedTuple):
    out: Tensor  # empty
    reads: tuple[Tensor]
    limit: int
    subject: str


Step = Map | Matmul | Reduce | CheckIndices


def check_indexable(name: str, shape: Shape) -> None:
    if len(shape) > MAX_RANK:
        raise OpError(f"{name}: expected a rank of at most {MAX_RANK}, got {len(shape)}")
    if 0 in shape and math.prod(filter(None, shape)) >= 2**60:
        raise OpError(f"{name}: the shape {list(shape)} is too large to index, though it is empty")


class Builder(Generic[AttrsT]):
    """Records steps. Recordings are cached by structure, so whatever depends on a float attribute,
    a seed or a step count must come through `scalar` or `draws`, which read them on every run.
    """

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.checks: dict[int, int] = {}  # a check's id, to that of the tensor it guards
        self.node = 0
        self.label = ""
        self._tensors = 0

    def tensor(self, dtype: str, shape: Sequence[int]) -> Tensor:
        self._tensors += 1
        return Tensor(self._tensors - 1, dtype, tuple(shape))

    def scalar(self, read: Callable[[AttrsT], float], dtype: str | None = None) -> Parameter:
        """A number formed from the attributes in float64, and rounded once."""
        return Parameter("scalar", dtype, self.node, read)

    def draws(self, read: Callable[[AttrsT], object]) -> Parameter:
        """Each element's 24 random bits; `read` gives a `philox.Draws`."""
        return Parameter("draws", "int32", self.node, read)

    def map(
        self,
        formula: Formula,
        *arguments: Tensor | Parameter,
        dtype: str | None = None,
        shape: Shape | None = None,
    ) -> Tensor:
        """Apply a formula to each element. The dtype and shape default to the first argument's,
        and the other tensors are broadcast to that shape."""
        first = arguments[0]
        if isinstance(first, Tensor):
            dtype, shape = dtype or first.dtype, first.shape if shape is None else shape
        if dtype is None or shape is None:
            raise TypeError("a map that does not start with a tensor needs a dtype and a shape")
        working = working_dtype(dtype)
        typed = tuple(a if a.dtype else a._replace(dtype=working) for a in arguments)
        return self._add(Map(self.tensor(dtype, shape), formula, typed))

    def fill(self, value: float, dtype: str, shape: Shape) -> Tensor:
        return self.map(identity, self.scalar(lambda _: value), dtype=dtype, shape=shape)

    def positions(self, count: int) -> Tensor:
        position = Parameter("position", "int64", self.node, lambda _: None)
        return self.map(identity, position, dtype="int64", shape=(count,))

    def convert(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor if tensor.dtype == dtype else self.map(identity, tensor, dtype=dtype)

    def matmul(
        self, a: Tensor, b: Tensor, transposed: tuple[bool, bool] = (False, False)
    ) -> Tensor:
        shape = (a.shape[1 if transposed[0] else 0], b.shape[0 if transposed[1] else 1])
        if a.size == 0:
            return self.fill(0, a.dtype, shape)
        return self._add(Matmul(self.tensor(a.dtype, shape), (a, b), transposed))

    def reduce(self, reduction: Reduction, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        source = self.convert(tensor, "float32") if tensor.dtype in HALVES else tensor
        dtype = {"sum": "float64", "max": source.dtype, "argmax": "int64"}[reduction]
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(tensor.shape))
        if tensor.size == 0:
            return self.fill(0, dtype, shape)
        return self._add(Reduce(self.tensor(dtype, shape), (source,), reduction, tuple(axes)))

    def check_indices(self, name: str, indices: Tensor, limit: int, guarded: Tensor) -> None:
        """Fail the run, if `guarded` is needed, unless every index is in [0, limit)."""
        subject = f"{self.label}: {name}"
        check = CheckIndices(self.tensor("uint8", (0,)), (indices,), limit, subject)
        self.checks[self._add(check).id] = guarded.id

    def _add(self, step: Step) -> Tensor:
        self.steps.append(step)
        return step.out
