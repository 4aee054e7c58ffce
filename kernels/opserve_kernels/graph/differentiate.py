"""The backward pass, built from each op's own gradient op."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from opserve_kernels.dtypes import FLOATS
from opserve_kernels.errors import OpError, quote
from opserve_kernels.graph.model import GRAD_SUFFIX, Graph, Node
from opserve_kernels.ops import OPS
from opserve_kernels.record import Op
from opserve_kernels.steps import Builder, Tensor

Lower = Callable[[int, Op, Mapping[str, Tensor]], dict[str, Tensor]]


class _NoRule(NamedTuple):
    """Stands in for a gradient that cannot be computed. It is an error only if it is asked for."""

    reason: str


class Gradients:
    """Lowers the whole backward pass at once. Whatever is not needed is dropped later."""

    def __init__(
        self,
        graph: Graph,
        forward: Sequence[Mapping[str, Tensor]],
        start: tuple[str, Tensor],
        builder: Builder[Any],
        lower: Lower,
    ) -> None:
        """`forward` has each lowered node's inputs and outputs, masks and noise included."""
        self._builder = builder
        self._lower = lower
        self._graph = graph
        self._found: dict[str, Tensor | _NoRule] = dict([start])
        for index in reversed(range(len(forward))):
            self._step_back(index, graph.nodes[index], forward[index])

    def of(self, name: str, value: Tensor) -> Tensor:
        subject = quote(name + GRAD_SUFFIX)
        if value.dtype not in FLOATS:
            raise OpError(f"{subject}: expected {quote(name)} to be a float, got {value.dtype}")
        if name not in self._found:
            self._found[name] = self._builder.fill(0, value.dtype, value.shape)
        gradient = self._found[name]
        if isinstance(gradient, _NoRule):
            raise OpError(f"{subject} cannot be computed: {gradient.reason}")
        return gradient

    def _step_back(self, index: int, node: Node, forward: Mapping[str, Tensor]) -> None:
        upstream = {port: self._found[v] for port, v in node.outputs if v in self._found}
        if not upstream:
            return
        label = self._graph.label(index)
        results = self._apply_rule(index, node, forward, upstream)
        for port, value in node.inputs:
            if isinstance(results, _NoRule):
                self._accumulate(value, results)
            else:
                no_rule = _NoRule(f"{label} has no gradient rule for {port}")
                self._accumulate(value, results.get(f"{port}_grad", no_rule))

    def _apply_rule(
        self,
        index: int,
        node: Node,
        forward: Mapping[str, Tensor],
        upstream: Mapping[str, Tensor | _NoRule],
    ) -> dict[str, Tensor] | _NoRule:
        rule = OPS.get(f"{node.op}_grad")
        available = dict(forward)
        for port, gradient in upstream.items():
            if isinstance(gradient, _NoRule):
                return gradient
            available[f"{port}_grad"] = gradient
        if rule is None:
            return _NoRule(f"{self._graph.label(index)} has no gradient rule")
        for port in upstream:
            if f"{port}_grad" not in rule.inputs:
                return _NoRule(f"{self._graph.label(index)} has no gradient rule through {port}")
        for name, declared in rule.inputs.items():
            if (dtype := available[name].dtype) not in declared.dtypes:
                return _NoRule(f"{self._graph.label(index)} has no gradient rule for {dtype}")
        return self._lower(index, rule, {name: available[name] for name in rule.inputs})

    def _accumulate(self, name: str, gradient: Tensor | _NoRule) -> None:
        earlier = self._found.get(name)
        if isinstance(earlier, Tensor) and isinstance(gradient, Tensor):
            self._found[name] = self._builder.map(operator.add, earlier, gradient)
        elif not isinstance(earlier, _NoRule):
            self._found[name] = gradient
