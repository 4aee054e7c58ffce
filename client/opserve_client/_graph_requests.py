"""The requests that run a graph, ask for its shapes or store it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from opserve_client._arrays import as_attr, check_by_name
from opserve_client._errors import invalid
from opserve_client._graph import Graph, filled
from opserve_client._listing import listing
from opserve_client._protocol import Ask, Flow, Session, read_tensors
from opserve_client._types import Reply, TensorLike
from opserve_client._values import Value
from opserve_client.wire.message import DTYPES, Shape, quote


class Spec(NamedTuple):
    dtype: np.dtype[Any]
    shape: Shape

    def __repr__(self) -> str:
        return f"{self.dtype.name} {list(self.shape)}"


class Shapes(dict[str | Value, Spec]):
    """By each `Value` of a graph, and by each name of its `output`. It prints as the graph does,
    with a dtype and shape beside each node."""

    def __init__(self, graph: Graph, by_name: Mapping[str, Spec]) -> None:
        super().__init__({Value(name, graph): spec for name, spec in by_name.items()})
        self.update({output: by_name[name] for output, name in graph._outputs.items()})
        self._graph, self._by_name = graph, by_name

    def __repr__(self) -> str:
        return listing(self._graph, self._by_name)


def stored_form(graph: Graph) -> tuple[dict[str, TensorLike], dict[str, Any]]:
    """The weights and the fields that store a graph as an op."""
    if graph._keep or graph._keep_if:
        raise invalid("keep: a stored op keeps nothing; return these values with output()")
    if graph._attrs:
        raise invalid(f"{graph._attrs[0]}: a stored op's attributes are fixed; give this a value")
    nodes = graph._nodes.copy()
    for index in graph._varying:
        nodes[index] = {**nodes[index], "attrs": filled(nodes[index]["attrs"], {})}
    arguments = list(dict.fromkeys(graph._inputs))
    fields = {"nodes": nodes, "outputs": graph._outputs, "backward": graph._backward}
    return graph._constants, {"arguments": arguments, **fields}


class GraphRun:
    """Builds the request for one run of a graph, and gives the reply's outputs their names."""

    def __init__(
        self,
        graph: Graph,
        inputs: Mapping[str, TensorLike] | None,
        attrs: Mapping[str, Any] | None,
        offset: int = 0,
        **switches: bool,
    ) -> None:
        """`switches` are the request's fields that are off unless given, such as `profile`."""
        _check_arguments(graph, inputs, attrs)
        inputs, attrs = inputs or {}, attrs or {}
        check_names("inputs", graph._inputs, inputs)
        check_names("attrs", graph._attrs, attrs)
        self.changes_workspace = bool(graph._keep)
        self._graph = graph
        # In the URL, a new offset does not make the service read the nodes again.
        self._query = {"offset": as_attr("offset", offset)} if offset else {}
        self._outputs = dict(graph._outputs)
        self._inputs = {**graph._constants, **inputs}
        nodes = graph._nodes.copy()
        for index in graph._varying:
            nodes[index] = {**nodes[index], "attrs": filled(nodes[index]["attrs"], attrs)}
        self._fields: dict[str, Any] = {
            "nodes": nodes,
            "outputs": list(dict.fromkeys(graph._outputs.values())),
            "backward": graph._backward,
            "keep": graph._keep or None,
            "keep_if": graph._keep_if,
            **{name: True for name, is_on in switches.items() if is_on},
        }

    def ask(self, session: Session, timeout: float | None, **fields: object) -> Ask:
        ask = session.compute("/graph", self._inputs, {**self._fields, **fields}, timeout)
        return ask._replace(query=self._query) if self._query else ask

    def shapes(self, session: Session, **fields: object) -> Flow[Shapes]:
        # The service describes only the gradients that are used.
        outputs = list(dict.fromkeys([*self._fields["outputs"], *self._graph._gradients]))
        ask = self.ask(session, None, dry_run=True, outputs=outputs, **fields)
        values = read_tensors((yield from session.send(ask)))[1]["values"]
        specs = {name: Spec(DTYPES[v["dtype"]], tuple(v["shape"])) for name, v in values.items()}
        return Shapes(self._graph, specs)

    def renamed(self, reply: Reply) -> Reply:
        return replace(reply, outputs={name: reply.outputs[v] for name, v in self._outputs.items()})


def _check_arguments(graph: object, inputs: Mapping[str, object] | None, attrs: object) -> None:
    if not isinstance(graph, Graph):
        raise invalid(
            f"graph: expected a Graph, got {quote(graph)}; run() reads no model file, and call() "
            "runs an op by name"
        )
    for subject, given in (("inputs", inputs), ("attrs", attrs)):
        if given is not None:
            check_by_name(subject, given)
    for name, value in (inputs or {}).items():
        if value is None:  # otherwise a workspace tensor of the same name would be read instead
            raise invalid(f"{name}: expected a tensor, got None")


def check_names(kind: str, declared: Sequence[str], given: Mapping[str, object]) -> None:
    if set(declared) != set(given):
        raise invalid(
            f"{kind}: expected {sorted(set(declared))} for this graph, got {sorted(given)}"
        )
