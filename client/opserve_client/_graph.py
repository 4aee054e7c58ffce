"""Build a graph with the same methods as a direct call, to run it many times."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import numpy as np

from opserve_client._arrays import as_attr, as_tensor, check_by_name, refuse_lookalikes
from opserve_client._errors import invalid
from opserve_client._labels import callers_line
from opserve_client._listing import listing
from opserve_client._methods import GraphMethods, Outputs
from opserve_client._types import Attr, Stored, TensorLike, Weight
from opserve_client._values import Value
from opserve_client.wire.message import BareList, Ref, quote

_GRAD = "@GRAD"
_FIXED = (type(None), bool, int, float, str)
# In these ops, as with an operator, a plain number takes the dtype of the tensor beside it.
_CHOOSING = ("where", "maximum", "minimum")


class Graph(GraphMethods):
    """Many ops in one round trip. Each op method adds a node, and returns its `Value`s.

    An array that is passed to an op method is a constant. It is not copied: each run sends what
    it holds then.
    """

    def __init__(self) -> None:
        self._nodes: list[dict[str, Any]] = []
        self._varying: list[int] = []  # the nodes whose attributes are read at each run
        self._inputs: list[str] = []
        self._attrs: list[str] = []
        self._constants: dict[str, TensorLike] = {}
        self._outputs: dict[str, str] = {}
        self._keep: dict[str, str] = {}
        self._keep_if: str | None = None
        self._backward: str | None = None
        self._gradients: list[str] = []
        self._kinds: dict[str, str] = {}  # what each name stands for

    def __str__(self) -> str:
        return listing(self, {})

    def __repr__(self) -> str:
        return f"<Graph of {len(self._nodes)} node{'s' * (len(self._nodes) != 1)}>"

    def input(self, name: str) -> Value:
        """A tensor that is given on each run."""
        value = self._named(name, "an input")
        self._inputs.append(name)
        return value

    def stored(self, name: str) -> Value:
        """A tensor of the workspace that the graph is run in."""
        return self._named(name, "a stored tensor")

    def attr(self, name: str) -> Attr:
        """An attribute that is given on each run, such as a learning rate."""
        self._attrs.append(name)
        return Attr(name)

    def call(
        self,
        op: str,
        inputs: Mapping[str, Value | TensorLike | None],
        attrs: Mapping[str, Any] | None = None,
    ) -> "NodeOutputs":
        """Add a node of any op by name, such as a stored one. Index the result by output name."""
        if not isinstance(op, str):
            raise invalid(f"op: expected a name, got {type(op).__name__}")
        check_by_name("inputs", inputs)
        check_by_name("attrs", {} if attrs is None else attrs)
        return self._add_node(op, inputs, dict(attrs or {}))

    def gradients(
        self, of: Value, wrt: Iterable[Value], upstream: TensorLike | None = None
    ) -> list[Value]:
        """The gradients of the sum of `of`, weighted by any `upstream`, for each of `wrt`."""
        if isinstance(wrt, Value):
            raise invalid("gradients: wrt: expected a list of values, got one; write [value]")
        start = self._own_name("gradients: of", of)
        names = [self._own_name("gradients: wrt", value) for value in wrt]
        if self._backward not in (None, start):
            raise invalid("gradients: a graph has one backward pass, which starts elsewhere")
        if upstream is not None:
            if self._backward and not _is_same(self._constants.get(start + _GRAD), upstream):
                raise invalid(
                    "gradients: a graph has one backward pass, which has another upstream"
                )
            self._add_constant("gradients: upstream", start + _GRAD, upstream)
        self._backward = start
        self._gradients += [name + _GRAD for name in names]
        # The gradient of `of` with respect to itself is `upstream`, so the two may share a name.
        return [
            Value(name + _GRAD, self) if name == start else self._named(name + _GRAD, "a gradient")
            for name in names
        ]

    def output(self, /, **values: Value) -> None:
        """Send these values back, under these names. A name's last value counts."""
        for name, value in values.items():
            self._outputs[name] = self._name_of(f"output: {name}", value)

    def keep(self, name: str, value: Value) -> None:
        """Store a value in the workspace when the run ends. A run keeps all of them or none."""
        self._keep[name] = self._name_of(f"keep: {name}", value)

    def keep_if(self, condition: Value) -> None:
        """Keep nothing unless this one bool is true. The reply's `kept` says which it was."""
        self._keep_if = self._own_name("keep_if", condition)

    def _named(self, name: str, kind: str) -> Value:
        """Claim a value's name. The service knows values only by name, so it must be unique."""
        if not isinstance(name, str):
            raise invalid(f"expected a string to name {kind}, got {type(name).__name__}")
        if (first := self._kinds.setdefault(name, kind)) != kind:
            raise invalid(f"{name}: this name is taken by {first}, so {kind} cannot have it too")
        return Value(name, self)

    def _add_constant(self, subject: str, name: str, tensor: TensorLike) -> str:
        if not isinstance(tensor, Stored | Weight):
            refuse_lookalikes(subject, tensor)
        self._constants[self._named(name, "a constant").name] = tensor
        return name

    def _name_of(self, subject: str, value: Value | TensorLike) -> str:
        if isinstance(value, Value):
            return self._own_name(subject, value)
        return self._add_constant(subject, f"constant:{len(self._constants)}", value)

    def _own_name(self, subject: str, value: object) -> str:
        if not isinstance(value, Value):
            refuse_lookalikes(subject, value)
            raise invalid(f"{subject}: expected a value of this graph; make a constant an input")
        if value.graph is not self:
            raise invalid(f"{value.name}: expected a value of this graph, got one of another")
        return value.name

    def _apply(
        self, op: str, inputs: Mapping[str, Any], attrs: Mapping[str, Any], outputs: Outputs
    ) -> Any:
        for port, other in ("xy", "yx") if op in _CHOOSING else ():
            if isinstance(like := inputs[other], Value) and like.graph is self:
                inputs = {**inputs, port: like._in_own_dtype(inputs[port])}
        values = self.call(op, inputs, attrs)
        return outputs.gather({port: values[port] for port in outputs.names})

    def _add_node(
        self, op: str, inputs: Mapping[str, Any], attrs: Mapping[str, Any]
    ) -> "NodeOutputs":
        reads = {
            port: self._name_of(f"{op}: {port}", value)
            for port, value in inputs.items()
            if value is not None
        }
        fixed = filled({n: value for n, value in attrs.items() if not isinstance(value, Attr)}, {})
        if all(map(_is_fixed, attrs.values())):
            attrs = fixed
        else:
            self._varying.append(len(self._nodes))
        label = callers_line()
        self._nodes.append(
            {"op": op, "inputs": reads, "attrs": attrs, "outputs": {}, "label": label}
        )
        return NodeOutputs(self, len(self._nodes) - 1)


class NodeOutputs:
    """A node's outputs by name. Only the service knows them all, so they cannot be listed."""

    def __init__(self, graph: Graph, index: int) -> None:
        self._graph = graph
        self._index = index

    def __getitem__(self, port: str) -> Value:
        node = self._graph._nodes[self._index]
        if not isinstance(port, str):
            raise invalid(f"{node['op']}: expected an output's name, got {quote(port)}")
        value = self._graph._named(f"{node['op']}:{self._index}:{port}", "an op's output")
        node["outputs"][port] = value.name
        return value

    def __iter__(self) -> NoReturn:
        raise TypeError("a graph cannot list a node's outputs; pick each by name, as in ['out']")


def _is_same(first: TensorLike | None, second: TensorLike) -> bool:
    if first is None or first is second:
        return first is second
    a, b = (as_tensor("gradients: upstream", tensor) for tensor in (first, second))
    if isinstance(a, Ref) or isinstance(b, Ref):
        return type(a) is type(b) and a == b
    a, b = (np.reshape(t.values, t.shape) if isinstance(t, BareList) else t for t in (a, b))
    return bool(np.array_equal(a, b))


def _is_fixed(value: object) -> bool:
    is_list = isinstance(value, list | tuple) and all(type(item) is int for item in value)
    return is_list or type(value) in _FIXED


def filled(attrs: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    return {n: as_attr(n, given[v.name] if isinstance(v, Attr) else v) for n, v in attrs.items()}
