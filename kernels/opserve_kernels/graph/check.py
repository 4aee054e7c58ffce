"""Check a whole graph against its inputs' shapes, and lower it to the steps that are needed."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opserve_kernels.attrs import Attrs
from opserve_kernels.cache import Cache
from opserve_kernels.dtypes import FLOATS, Spec
from opserve_kernels.errors import OpError, quote
from opserve_kernels.graph.differentiate import Gradients
from opserve_kernels.graph.fuse import fuse
from opserve_kernels.graph.model import GRAD_SUFFIX, Graph
from opserve_kernels.graph.plan import Plan, make_plan
from opserve_kernels.ops import OPS
from opserve_kernels.record import Op
from opserve_kernels.steps import Builder, Matmul, Step, Tensor, check_indexable

CACHED_STEPS = 50_000  # over all cached programs; a step takes about a kilobyte
_ENTRY_STEPS = 16  # what a cache entry costs beyond its steps


@dataclass(frozen=True, eq=False)
class Program:
    inputs: Mapping[str, Tensor]
    results: Mapping[str, Tensor]
    steps: Sequence[Step]
    computed_bytes: int  # of every value that is needed, whether or not it is ever stored
    flops: int  # of the matrix products

    @functools.cached_property
    def bytes_touched(self) -> int:
        """What the steps would read and write if none were fused."""
        tensors = [tensor for step in self.steps for tensor in (step.out, *step.reads)]
        return sum(tensor.spec.nbytes for tensor in tensors or self.results.values())

    @functools.cached_property
    def plan(self) -> Plan:
        wanted = {tensor.id for tensor in self.results.values()}
        return make_plan(fuse(self.steps, wanted), wanted)


class _Lowering:
    def __init__(self, graph: Graph, attrs: Sequence[Attrs], specs: Mapping[str, Spec]) -> None:
        self._graph = graph
        self._attrs = attrs
        self._builder: Builder[Any] = Builder()
        self._inputs = {name: self._input(name, spec) for name, spec in specs.items()}
        self._values = dict(self._inputs)
        self._forward: list[Mapping[str, Tensor]] = []
        self._passed_on: dict[int, Tensor] = {}
        self._gradients: Gradients | None = None

    def program(self) -> Program:
        for index in range(len(self._graph.nodes)):
            self._add_node(index)
        if self._graph.backward is not None:
            self._backward_pass(self._graph.backward)
        results = {name: self._value("outputs", name) for name in self._graph.wanted}
        steps = self._needed_steps({tensor.id for tensor in results.values()})
        inner = {step.out.id for step in steps} - {tensor.id for tensor in results.values()}
        computed = [*results.values(), *(t for t in self._passed_on.values() if t.id in inner)]
        return Program(
            self._inputs,
            results,
            steps,
            computed_bytes=sum(tensor.spec.nbytes for tensor in computed),
            flops=sum(2 * step.out.size * step.inner for step in steps if isinstance(step, Matmul)),
        )

    def _input(self, name: str, spec: Spec) -> Tensor:
        subject = f"{self._graph.label(0)}: {name}" if self._graph.is_single_op else quote(name)
        if name != f"{self._graph.backward}{GRAD_SUFFIX}":
            self._refuse_gradient_name(subject, name)
        check_indexable(subject, spec.shape)
        return self._builder.tensor(*spec)

    def _refuse_gradient_name(self, subject: str, name: str) -> None:
        if self._graph.backward is not None and name.endswith(GRAD_SUFFIX):
            raise OpError(
                f"{subject}: expected each value to be named once, but backward makes {quote(name)}"
            )

    def _add_node(self, index: int) -> None:
        node, label = self._graph.nodes[index], self._graph.label(index)
        inputs = {port: self._value(f"{label}: {port}", name) for port, name in node.inputs}
        outputs = self._lower(index, OPS[node.op], inputs)
        self._forward.append({**inputs, **outputs})
        for port, name in node.outputs:
            self._refuse_gradient_name(f"{label}: {port}", name)
            if name in self._values:
                raise OpError(
                    f"{label}: {port}: expected each value to be named once, "
                    f"got {quote(name)} again"
                )
            self._values[name] = outputs[port]

    def _lower(self, index: int, op: Op, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        self._builder.node, self._builder.label = index, self._graph.label(index)
        self._passed_on.update((tensor.id, tensor) for tensor in inputs.values())
        try:
            return op.lower(self._builder, self._attrs[index], inputs)
        except OpError as error:
            raise OpError(f"{self._builder.label}: {error}") from None

    def _value(self, user: str, name: str) -> Tensor:
        if name in self._values:
            return self._values[name]
        base, backward = name.removesuffix(GRAD_SUFFIX), self._graph.backward
        if base in self._values and backward is not None:
            try:
                return self._backward_pass(backward).of(base, self._values[base])
            except OpError as error:
                raise OpError(f"{user}: {error}") from None
        hint = "; gradients need backward" if base in self._values else ""
        raise OpError(
            f"{user}: expected the name of an input, a workspace tensor or an earlier node's "
            f"output, got {quote(name)}{hint}"
        )

    def _backward_pass(self, name: str) -> Gradients:
        if self._gradients is None:
            if name not in self._values:
                raise OpError(
                    "backward: expected a value that is named before any gradient is used, "
                    f"got {quote(name)}"
                )
            start = (name, self._first_gradient(name, self._values[name]))
            self._gradients = Gradients(
                self._graph, self._forward, start, self._builder, self._lower
            )
        return self._gradients

    def _first_gradient(self, name: str, value: Tensor) -> Tensor:
        if value.dtype not in FLOATS:
            raise OpError(f"backward: expected {quote(name)} to be a float, got {value.dtype}")
        given = self._inputs.get(name + GRAD_SUFFIX)
        if given is None:
            return self._builder.fill(1, value.dtype, value.shape)
        if given.spec != value.spec:
            raise OpError(
                f"{quote(name + GRAD_SUFFIX)}: expected {value.dtype} {list(value.shape)} like "
                f"{quote(name)}, got {given.dtype} {list(given.shape)}"
            )
        return given

    def _needed_steps(self, needed: set[int]) -> list[Step]:
        checks = self._builder.checks
        steps = []
        for step in reversed(self._builder.steps):
            is_needed = checks.get(step.out.id, step.out.id) in needed
            if is_needed and (step.out.size or step.out.id in checks):
                steps.append(step)
                needed.update(tensor.id for tensor in step.reads)
        return steps[::-1]


_programs: Cache[Program] = Cache(CACHED_STEPS)


def cache_weight(graph: Graph, program: Program) -> int:
    return _ENTRY_STEPS + len(program.steps) + len(graph.nodes) + len(program.inputs)


def check(graph: Graph, attrs: Sequence[Attrs], specs: Mapping[str, Spec]) -> Program:
    """Raise OpError unless the whole graph can run on inputs like `specs`."""
    key = (graph, tuple(specs.items()))
    program = _programs.get(key)
    if program is None:
        program = _Lowering(graph, attrs, specs).program()
        _programs.put(key, program, cache_weight(graph, program))
    return program
