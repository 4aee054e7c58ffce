"""Build the backward pass of a graph, a node at a time.

A node's gradient is derived from its steps, unless its op has an explicit `_grad` op.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from opserve_kernels.dtypes import FLOATS, INDICES, MASKS
from opserve_kernels.errors import OpError, quote
from opserve_kernels.graph.model import GRAD_SUFFIX, Graph
from opserve_kernels.ir.builder import AnyBuilder
from opserve_kernels.ir.gradients import derive
from opserve_kernels.ir.tensor import Tensor
from opserve_kernels.ops.record import Op
from opserve_kernels.ops.registry import Registry

Lower = Callable[[int, Op, Mapping[str, Tensor], str], dict[str, Tensor]]
Enter = Callable[[int], AbstractContextManager[None]]  # makes new steps read a node's attributes


class Lowered(NamedTuple):
    """A node's tensors by port, masks and noise included, and where its steps are."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    steps: slice


class NoRule(NamedTuple):
    """Stands in for a gradient that cannot be computed. It is an error only if it is asked for."""

    reason: str


def explicit_gradients(
    label: str,
    rule: Op | None,
    forward: Lowered,
    upstream: Mapping[str, Tensor],
    lower: Callable[[Op, Mapping[str, Tensor]], dict[str, Tensor]],
) -> dict[str, Tensor] | NoRule:
    """The gradient for each of a node's input ports, from its op's own `_grad` op."""
    if rule is None:
        return NoRule(f"{label} has no gradient rule")
    for port in upstream:
        if f"{port}_grad" not in rule.inputs:
            return NoRule(f"{label} has no gradient rule through {port}")
    known = forward.inputs | forward.outputs | {f"{port}_grad": g for port, g in upstream.items()}
    inputs = {name: known[name] for name in rule.inputs if name in known}
    for name, tensor in inputs.items():
        if tensor.dtype not in rule.inputs[name].dtypes:
            return NoRule(f"{label} has no gradient rule for {tensor.dtype}")
    return {name.removesuffix("_grad"): gradient for name, gradient in lower(rule, inputs).items()}


class Gradients:
    """Lowers the whole backward pass at once. Whatever is not needed is dropped later."""

    def __init__(
        self, registry: Registry, graph: Graph, builder: AnyBuilder, lower: Lower, enter: Enter
    ) -> None:
        self._registry = registry
        self._graph = graph
        self._builder = builder
        self._lower = lower
        self._enter = enter
        self._found: dict[str, Tensor | NoRule] = {}
        self._unrounded: dict[str, str] = {}  # the dtype of each sum that is kept in a wider one

    def run_back(self, forward: Sequence[Lowered], start: tuple[str, Tensor]) -> None:
        self._found.update([start])
        for index in reversed(range(len(forward))):
            self._step_back(index, forward[index])

    def of(self, name: str, value: Tensor) -> Tensor:
        subject = quote(name + GRAD_SUFFIX)
        if value.dtype not in FLOATS:
            raise OpError(f"{subject}: expected {quote(name)} to be a float, got {value.dtype}")
        if name not in self._found:
            self._found[name] = self._builder.fill(0, value.dtype, value.shape)
        gradient = self._total(name)
        if isinstance(gradient, NoRule):
            raise OpError(f"{subject} cannot be computed: {gradient.reason}")
        return gradient

    def _step_back(self, index: int, forward: Lowered) -> None:
        """Propagate gradients back through one node.

        A comparison's result counts as a constant, and so do the indices of an op whose gradient is
        derived. A path through any other integer has no gradient.
        """
        node, label = self._graph.nodes[index], self._graph.label(index)
        upstream = {port: self._total(v) for port, v in node.outputs if v in self._found}
        rule = self._registry.gradient_of(node.op)
        constant = (*MASKS, *INDICES) if rule and rule.derived_from else ("bool",)
        varying = [
            (port, v) for port, v in node.inputs if forward.inputs[port].dtype not in constant
        ]
        if not upstream or not varying:
            return
        results = self._apply_rule(index, rule, forward, upstream)
        for port, value in varying:
            if isinstance(results, NoRule):
                self._accumulate(value, results)
            else:
                no_rule = NoRule(f"{label} has no gradient rule for {port}")
                self._accumulate(value, results.get(port, no_rule))

    def _apply_rule(
        self,
        index: int,
        rule: Op | None,
        forward: Lowered,
        upstream: Mapping[str, Tensor | NoRule],
    ) -> dict[str, Tensor] | NoRule:
        """The gradient for each input port."""
        label, given = self._graph.label(index), {}
        for port, gradient in upstream.items():
            if isinstance(gradient, NoRule):
                return gradient
            given[port] = gradient
        if rule and rule.derived_from:
            flows = [(forward.outputs[port], gradient) for port, gradient in given.items()]
            steps = self._builder.steps[forward.steps]
            with self._enter(index):
                return derive(self._builder, steps, flows, forward.inputs)

        def lower(op: Op, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return self._lower(index, op, inputs, "the gradient of ")

        return explicit_gradients(label, rule, forward, given, lower)

    def _total(self, name: str) -> Tensor | NoRule:
        """A value's gradient. Rounded once, since a bfloat16 sum of ones would stop at 256."""
        total, dtype = self._found[name], self._unrounded.pop(name, None)
        if dtype and isinstance(total, Tensor):
            total = self._found[name] = self._builder.convert(total, dtype)
        return total

    def _accumulate(self, name: str, gradient: Tensor | NoRule) -> None:
        earlier = self._found.get(name)
        if isinstance(earlier, Tensor) and isinstance(gradient, Tensor):
            self._unrounded.setdefault(name, earlier.dtype)
            self._found[name] = self._builder.add_gradients(earlier, gradient)
        elif not isinstance(earlier, NoRule):
            self._found[name] = gradient
