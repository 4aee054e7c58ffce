"""Lower a model's nodes to steps, for one call's shapes."""

from collections.abc import Mapping, Sequence
from typing import Any

from opserve_kernels.dtypes import MAX_RANK, HostArray
from opserve_kernels.errors import OpError, quote
from opserve_kernels.ir.builder import AnyBuilder, Builder
from opserve_kernels.ir.tensor import Tensor, check_indexable
from opserve_kernels.onnx import folding
from opserve_kernels.onnx.context import Context
from opserve_kernels.onnx.limits import MAX_GROWN_ELEMENTS, MAX_STEPS
from opserve_kernels.onnx.model import FileError, Model, Node
from opserve_kernels.onnx.tensors import UNNAMED

Value = Tensor | HostArray  # an array is known while lowering


def check_shapes(model: Model, given: Mapping[str, Tensor]) -> None:
    """Check the inputs against the shapes that the file declares."""
    for name, spec in model.weights.items():  # other sizes may be meant, as in a new head
        if given[name].rank != len(spec.shape):
            got = list(given[name].shape)
            raise OpError(f"{quote(name)}: expected the rank of {list(spec.shape)}, got {got}")
    bound: dict[str, tuple[int, str]] = {}
    for name in model.inputs:
        shape = given[name].shape
        declared = model.shapes.get(name, shape)
        pairs = list(zip(declared, shape, strict=False))
        if len(declared) != len(shape) or any(isinstance(a, int) and a != b for a, b in pairs):
            expected = ", ".join(quote(size).strip("'") for size in declared)
            raise OpError(f"{quote(name)}: expected the shape [{expected}], got {list(shape)}")
        for free, size in pairs:
            if isinstance(free, str) and free != UNNAMED:
                first, owner = bound.setdefault(free, (size, name))
                if size != first:
                    raise OpError(
                        f"{quote(name)}: expected the size {quote(free)} to be {first}, as in "
                        f"{quote(owner)}, got {size} in {list(shape)}"
                    )


class Lowering:
    node: Node | None = None  # the latest to be started

    def __init__(self, model: Model, builder: AnyBuilder, *, is_test: bool) -> None:
        self._model = model
        self._context = Context(builder, model.opset, is_test=is_test)
        self._values: dict[str, Any] = dict(model.constants)
        self._budget = folding.Budget()
        self._most_steps = len(builder.steps) + MAX_STEPS

    def outputs(self, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Lower the model, and return its outputs. `given` has every input and weight."""
        self._values.update(given)
        context = self._context
        context.given = {name: given[name].shape for name in self._model.inputs}
        context.sources = self._model.sources
        try:
            self._add(self._model.nodes)
        except OpError as error:
            assert self.node is not None
            reads = [] if isinstance(error, FileError) else self.node.reads
            origin = context.origin(*reads, with_shapes=True)
            raise type(error)(f"{self.node.label}: {error}{origin}") from None
        # Two outputs may be one value, and each needs an id of its own for its gradient.
        builder, outputs = self._context.builder, {}
        for name, value in self._model.outputs.items():
            tensor = _as_tensor(self._context, self._values[value])
            outputs[name] = builder.with_gradients(tensor, [tensor], lambda upstream: [upstream])
        return outputs

    def _add(self, nodes: Sequence[Node]) -> None:
        values, builder = self._values, self._context.builder
        for node in nodes:
            self.node, label = node, f"{builder.label}: {node.label}" if builder.origins else ""
            builder.begin_node(label)
            results = self._results(node)
            if results is None:
                self._add(node.spelling)
                continue
            for name, result in zip(node.outputs, results, strict=False):
                if not 0 < result.size <= MAX_GROWN_ELEMENTS or len(result.shape) > MAX_RANK:
                    self._check_size(node, result)
                if label and isinstance(result, Tensor):
                    builder.check_for_nans(label, result)
                values[name] = result
            if len(builder.steps) > self._most_steps:
                raise FileError(f"expected a model of at most {MAX_STEPS} steps, got more")

    def _check_size(self, node: Node, result: Value) -> None:
        """Refuse a huge tensor made from constants alone. The limits on calls cover all others."""
        check_indexable("the result", result.shape)
        sizes = [self._values[name].size for name in node.reads]
        if node.is_fixed and result.size > max([MAX_GROWN_ELEMENTS, *sizes]):
            raise FileError(
                f"expected constants and weights to grow to at most {MAX_GROWN_ELEMENTS} "
                f"elements, got the shape {list(result.shape)}"
            )

    def _results(self, node: Node) -> Sequence[Value] | None:
        values, attrs = self._values, node.attrs
        inputs = [values[name] if name else None for name in node.inputs]
        if node.known:
            known = node.known.items()
            attrs = attrs | {port: folding.numbers(node, port, values[n]) for port, n in known}
        if node.is_static and (result := folding.shortcut(node, inputs, attrs)) is not None:
            return [result]
        if not node.decides_shapes:
            return _lower(self._context, node, inputs, attrs)
        apart = Context(Builder(), self._model.opset, is_test=True)
        apart.builder.label = node.label
        results = [_as_tensor(apart, each) for each in _lower(apart, node, inputs, attrs) or ()]
        for tensor in results:
            check_indexable("the result", tensor.shape)
        return self._budget.evaluate(apart.builder, results)


def _as_tensor(context: Context, value: Value) -> Tensor:
    return value if isinstance(value, Tensor) else context.constant(value)


def _lower(
    context: Context, node: Node, inputs: Sequence[Value | None], attrs: Mapping[str, Any]
) -> list[Value] | None:
    context.node = node
    tensors = [None if value is None else _as_tensor(context, value) for value in inputs]
    results = node.operator.lower(context, *tensors, **attrs)
    return results if results is None or isinstance(results, list) else [results]
