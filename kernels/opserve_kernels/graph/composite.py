"""An op that is made of a graph."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from opserve_kernels.dtypes import FLOATS, Spec
from opserve_kernels.errors import OpError
from opserve_kernels.graph.differentiate import Lowered, NoRule, explicit_gradients
from opserve_kernels.graph.interface import check_names, inputs_of, output_dtypes
from opserve_kernels.graph.lower import GraphLowering
from opserve_kernels.graph.model import Graph
from opserve_kernels.graph.outline import graph_interior, running_in
from opserve_kernels.graph.streams import node_readers
from opserve_kernels.ir.builder import AnyBuilder, Reader
from opserve_kernels.ir.tensor import Tensor
from opserve_kernels.ops import bounds
from opserve_kernels.ops.attrs import Attrs, ModelAttrs
from opserve_kernels.ops.interior import UPDATED, nested_name
from opserve_kernels.ops.record import Op, Reference, Stored
from opserve_kernels.ops.registry import Registry

# Lowering this many inputs or outputs takes about as long as lowering a node.
_TENSORS_PER_NODE = 16


class Composite(NamedTuple):
    graph: Graph
    attrs: Sequence[Attrs]  # each node's
    arguments: Sequence[str]
    weights: Mapping[str, Spec]
    outputs: Mapping[str, str]  # the op's name for each, to the graph's


def node_count(ops: Registry, graph: Graph) -> int:
    """The number of nodes, including those inside stored ops, counted without expanding them."""
    return sum([ops[node.op].stored.node_count for node in graph.nodes])


def graph_op(name: str, ops: Registry, parts: Composite) -> Op:
    """Make an op of a graph. Shapes and dtypes are checked at each call, once they are known."""
    graph, given_names = parts.graph, [*parts.arguments, *parts.weights]
    check_names(graph, given_names)
    readers, is_random = node_readers(graph, parts.attrs)
    interior = graph_interior(ops, graph, parts.attrs, parts.weights, parts.outputs)

    def lowering(builder: AnyBuilder, attrs: Attrs, /, **given: Tensor) -> dict[str, Tensor]:
        own = [read(attrs) for read in readers]
        held = {port: tensor for port, tensor in given.items() if port in interior.slots}
        named = {name: given[name] for name in given_names if name in given}
        values = _InnerLowering(ops, graph, own, builder, readers, held).results(named)
        outputs = {output: _own_value(builder, values[v]) for output, v in parts.outputs.items()}
        return outputs | {port + UPDATED: held[port] for port in interior.running if port in held}

    inputs = inputs_of(ops, graph, parts.arguments, parts.weights)
    dtypes = output_dtypes(ops, graph, parts.attrs, inputs)
    ports = sum(len(node.inputs) + len(node.outputs) for node in graph.nodes)
    tensors = len(given_names) + len(parts.outputs) + ports
    count = len(graph.nodes)
    return Op(
        name=name,
        inputs=inputs,
        outputs=tuple(parts.outputs),
        attrs=ModelAttrs if is_random else Attrs,
        lowering=lowering,
        mixes_dtypes=True,
        reference=Reference(
            description=f"A stored graph of {count} node{'s' * (count != 1)}.",
            bound=bounds.one_term,
            # The steps of a backward pass have no gradients of their own.
            gradient_bound=bounds.slope if graph.backward is None else None,
        ),
        stored=Stored(
            weights=parts.weights,
            node_count=_expanded_size(ops, graph, tensors),
            output_dtypes={output: dtypes[value] for output, value in parts.outputs.items()},
            interior=interior,
        ),
    )


def _expanded_size(ops: Registry, graph: Graph, tensors: int) -> int:
    """A graph's size for the node limit. A node with very many inputs counts as several."""
    inner = node_count(ops, graph) - len(graph.nodes)
    return inner + max(1, len(graph.nodes), tensors // _TENSORS_PER_NODE)


def _own_value(builder: AnyBuilder, tensor: Tensor) -> Tensor:
    """An alias of a value. Two outputs may be the same value, and each needs its own gradient."""
    return builder.with_gradients(tensor, [tensor], lambda upstream: [upstream])


class _InnerLowering(GraphLowering):
    """Lowers the nodes inside a stored graph.

    They all lie within one node of the outer graph, whose gradient is derived from their steps.
    """

    def __init__(
        self,
        registry: Registry,
        graph: Graph,
        attrs: Sequence[Attrs],
        builder: AnyBuilder,
        readers: Sequence[Reader],
        held: dict[str, Tensor],
    ) -> None:
        """`held` has the slots that the call gave, and gets their running statistics' updates."""
        super().__init__(registry, graph, attrs, builder)
        self._readers = readers
        self._held = held

    @contextlib.contextmanager
    def _enter(self, index: int) -> Iterator[None]:
        builder, outer = self._builder, self._builder.label
        builder.label = f"{outer}: {self._graph.label(index)}"
        try:
            with builder.inside(self._readers[index]):
                yield
        finally:
            builder.label = outer

    def _lower(
        self, index: int, op: Op, inputs: Mapping[str, Tensor], prefix: str = ""
    ) -> dict[str, Tensor]:
        if not prefix:
            inputs = {**self._given_from_outside(op), **inputs}
        outputs = super()._lower(index, op, inputs, prefix)
        for port, slot in running_in(op, self._graph.nodes[index], self._attrs[index]):
            if slot in self._held and not prefix:
                self._held[slot] = outputs[port + UPDATED]
        rule = self._registry.gradient_of(op.name)
        floats = {port: tensor for port, tensor in inputs.items() if tensor.dtype in FLOATS}
        if self._graph.backward is not None or not floats or (rule and rule.derived_from):
            return outputs
        declared, forward = dict(outputs), Lowered(dict(inputs), outputs, slice(0))
        with self._enter(index):
            for port, out in outputs.items():
                if out.dtype in FLOATS and (rule is None or _covers(rule, port, floats)):
                    gradients = functools.partial(self._gradients_of, index, rule, forward, port)
                    declared[port] = self._builder.with_gradients(
                        out, [*floats.values()], gradients
                    )
        return declared

    def _given_from_outside(self, op: Op) -> dict[str, Tensor]:
        names = ((port, nested_name(op.name, port)) for port in op.stored.interior.slots)
        return {port: self._held[name] for port, name in names if name in self._held}

    def _gradients_of(
        self, index: int, rule: Op | None, forward: Lowered, port: str, upstream: Tensor
    ) -> list[Tensor]:
        """Of an inner node's float inputs, given that of one output."""
        builder, label = self._builder, f"a stored op's {self._graph.label(index)}"

        def lower(op: Op, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return op.lower(builder, self._attrs[index], inputs)

        given = {port: builder.convert(upstream, forward.outputs[port].dtype)}
        if isinstance(found := explicit_gradients(label, rule, forward, given, lower), NoRule):
            raise OpError(found.reason)
        return [found[name] for name, tensor in forward.inputs.items() if tensor.dtype in FLOATS]


def _covers(rule: Op, port: str, floats: Mapping[str, Tensor]) -> bool:
    return f"{port}_grad" in rule.inputs and all(f"{n}_grad" in rule.outputs for n in floats)
