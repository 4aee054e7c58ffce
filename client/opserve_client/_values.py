"""A graph's tensors, whose operators add nodes to it."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from opserve_client._errors import invalid
from opserve_client._indexing import indexing_nodes
from opserve_client._labels import callers_line
from opserve_client._types import Placeholder, Stored, TensorLike, Weight
from opserve_client.wire.message import quote

_CONDITIONS = {
    *("equal", "less_than", "less_equal", "isfinite"),
    *("logical_and", "logical_or", "logical_not"),
}
_NUMBERS = (int, float, np.generic)
_OPERANDS = (*_NUMBERS, np.ndarray, list, Stored, Weight)


@dataclass(frozen=True, eq=False, repr=False)
class Value(Placeholder):
    """A tensor in a graph, which exists only while the graph runs. Its operators follow NumPy's,
    and a number beside one takes the tensor's dtype."""

    description = "a graph's value"
    remedy = "pass it as an input to that graph's ops, or to its output() and run the graph"

    name: str
    graph: Any = field(repr=False)

    # Python would otherwise iterate through `__getitem__`, without end.
    __iter__ = None

    def __bool__(self) -> bool:
        """Allow `if bias:` as a test for presence, but refuse to test a value not yet computed."""
        op, _, rest = self.name.partition(":")
        if rest and op in _CONDITIONS:
            self._refuse()
        return True

    def __hash__(self) -> int:
        return hash((self.name, self.graph))

    def __repr__(self) -> str:
        return f"Value(name={self.name!r})"

    if not TYPE_CHECKING:  # a type checker would take this to mean that every attribute exists

        def __getattr__(self, name: str) -> NoReturn:
            hint = ""
            if name in ("shape", "dtype", "ndim"):
                hint = "; that depends on the inputs, so ask a client's or workspace's shapes()"
            elif not name.startswith("_") and name != "graph" and hasattr(self.graph, name):
                hint = f"; write graph.{name}(value, ...)"
            raise AttributeError(f"a graph's value has no attribute {name!r}{hint}")

    def _node(self, op: str, inputs: Mapping[str, Any], **attrs: object) -> "Value":
        return _Computed(self.graph.call(op, inputs, attrs)["out"].name, self.graph)

    def _pair(self, op: str, x: "Operand", y: "Operand") -> "Value":
        return self._node(op, {"x": self._in_own_dtype(x), "y": self._in_own_dtype(y)})

    def _in_own_dtype(self, operand: "Operand") -> "Operand":
        """Turn a number into a node with this value's dtype, which only the service knows."""
        if operand is None:  # a node would take it for an input that is left out
            raise invalid(f"expected a tensor or a number to go with {self!r}, got None")
        if not isinstance(operand, _NUMBERS):
            return operand
        number = operand.item() if isinstance(operand, np.generic) else operand
        number = int(number) if isinstance(number, bool) else number
        return self._node("full_like", {"x": self}, fill_value=number)

    def _without_numbers(self, op: str, x: "Operand", y: "Operand") -> "Value":
        for operand in (x, y):
            if isinstance(operand, _NUMBERS) and not isinstance(operand, bool | np.bool_):
                raise invalid(f"{op}: expected a tensor, got the number {quote(operand)}")
        return self._pair(op, x, y)

    def __add__(self, other: "Operand") -> "Value":
        return self._pair("add", self, other)

    def __radd__(self, other: "Operand") -> "Value":
        return self._pair("add", other, self)

    def __sub__(self, other: "Operand") -> "Value":
        return self._pair("subtract", self, other)

    def __rsub__(self, other: "Operand") -> "Value":
        return self._pair("subtract", other, self)

    def __mul__(self, other: "Operand") -> "Value":
        return self._pair("multiply", self, other)

    def __rmul__(self, other: "Operand") -> "Value":
        return self._pair("multiply", other, self)

    def __truediv__(self, other: "Operand") -> "Value":
        return self._pair("divide", self, other)

    def __rtruediv__(self, other: "Operand") -> "Value":
        return self._pair("divide", other, self)

    def __pow__(self, other: "Operand") -> "Value":
        return self._pair("pow", self, other)

    def __rpow__(self, other: "Operand") -> "Value":
        return self._pair("pow", other, self)

    def __matmul__(self, other: "Operand") -> "Value":
        return self._without_numbers("matmul", self, other)

    def __rmatmul__(self, other: "Operand") -> "Value":
        return self._without_numbers("matmul", other, self)

    def __and__(self, other: "Operand") -> "Value":
        return self._without_numbers("logical_and", self, other)

    def __rand__(self, other: "Operand") -> "Value":
        return self._without_numbers("logical_and", other, self)

    def __or__(self, other: "Operand") -> "Value":
        return self._without_numbers("logical_or", self, other)

    def __ror__(self, other: "Operand") -> "Value":
        return self._without_numbers("logical_or", other, self)

    def __lt__(self, other: "Operand") -> "Value":
        return self._pair("less_than", self, other)

    def __le__(self, other: "Operand") -> "Value":
        return self._pair("less_equal", self, other)

    def __gt__(self, other: "Operand") -> "Value":
        return self._pair("less_than", other, self)

    def __ge__(self, other: "Operand") -> "Value":
        return self._pair("less_equal", other, self)

    def __eq__(self, other: object) -> Any:
        is_tensor = isinstance(other, (Value, *_OPERANDS))
        return _Equality(self, other, is_negated=False) if is_tensor else NotImplemented

    def __ne__(self, other: object) -> Any:
        is_tensor = isinstance(other, (Value, *_OPERANDS))
        return _Equality(self, other, is_negated=True) if is_tensor else NotImplemented

    def __neg__(self) -> "Value":
        return self * -1  # unlike 0 - x, this gives -0 for 0

    def __pos__(self) -> "Value":
        return self

    def __abs__(self) -> "Value":
        return self._node("abs", {"x": self})

    def __invert__(self) -> "Value":
        return self._node("logical_not", {"x": self})

    def __getitem__(self, key: Any) -> "Value":
        value = self
        for op, inputs, attrs in indexing_nodes(key):
            value = value._node(op, {"x": value, **inputs}, **attrs)
        return value

    @property
    def T(self) -> "Value":  # noqa: N802
        """With its axes reversed."""
        return self._node("transpose", {"x": self})

    def reshape(self, *shape: Any) -> "Value":
        """Takes the sizes, or one sequence of them. One may be -1, and 0 keeps that axis's size."""
        return self._node("reshape", {"x": self}, shape=shape[0] if len(shape) == 1 else shape)

    def astype(self, dtype: Any) -> "Value":
        is_builtin = dtype is float or dtype is int or dtype is bool
        return self._node("cast", {"x": self}, dtype=np.dtype(dtype) if is_builtin else dtype)


Operand = Value | TensorLike


class _Computed(Value):
    """An operator's result. It has no truth value, since `if a - b:` needs its numbers."""

    def __bool__(self) -> bool:
        self._refuse()


class _Equality(Value):
    """The result of `a == b` or `a != b`.

    Lists and dicts also use == to find an item. So the node is added only when the result is used
    as a tensor, and its truth value says whether `a` and `b` are the same value.
    """

    _parts: tuple[Value, Any, bool]
    _line: str  # where the comparison was written, which is not where its node is added

    def __init__(self, x: Value, y: object, *, is_negated: bool) -> None:
        vars(self).update(graph=x.graph, _parts=(x, y, is_negated), _line=callers_line())

    @functools.cached_property
    def name(self) -> str:
        x, y, is_negated = self._parts
        first = len(self.graph._nodes)
        equal = x._pair("equal", x, y)
        name = (~equal if is_negated else equal).name
        for node in self.graph._nodes[first:]:
            node["label"] = self._line
        return name

    def __bool__(self) -> bool:
        x, y, is_negated = self._parts
        if not isinstance(y, Placeholder | list):
            x._refuse()
        is_same = isinstance(y, Value) and (x.name, x.graph) == (y.name, y.graph)
        return is_same != is_negated
