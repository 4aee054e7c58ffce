"""Simplify a model once, so that lowering it for each new shape has less to do."""

from collections.abc import Hashable

from opserve_kernels.errors import OpError, quote
from opserve_kernels.onnx import folding
from opserve_kernels.onnx.model import Model, Node
from opserve_kernels.onnx.operators import OPERATORS
from opserve_kernels.onnx.patterns import replace_patterns


def simplify(model: Model) -> None:
    _Pruner(model).prune()
    _drop_dead_nodes(model)
    _mark_what_decides_shapes(model)
    replace_patterns(model)


class _Pruner:
    """Removes no-op and duplicate nodes, and folds arithmetic on small constants."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._same: dict[str, str] = {}  # for a value that is dropped, the one that stands for it
        self._seen: dict[Hashable, tuple[str, ...]] = {}
        self._static = set(model.constants)
        self._fixed = {*model.constants, *model.weights}

    def prune(self) -> None:
        model = self._model
        for name, values in model.constants.items():
            if values.size <= folding.SMALL:
                self._is_repeat((values.dtype, values.shape, values.tobytes()), (name,))
        kept = []
        for node in model.nodes:
            try:
                self._resolve(node)
                kept += [] if self._can_drop(node) else [node]
            except OpError as error:
                raise OpError(f"{node.label}: {error}") from None
        model.nodes = kept
        model.outputs = {name: self._same.get(v, v) for name, v in model.outputs.items()}

    def _resolve(self, node: Node) -> None:
        constants = self._model.constants
        node.inputs = tuple(self._same.get(name, name) for name in node.inputs)
        for port, given in reversed(list(node.known.items())):  # a dropout's mode, then its ratio
            name = node.known[port] = self._same.get(given, given)
            if port == "ratio" and not is_random(node):  # inference does not read it
                del node.known[port]
            elif name in constants:
                node.attrs[port] = folding.numbers(node, port, constants[node.known.pop(port)])
            elif name not in self._static:
                raise OpError(
                    f"{port}: expected a value that follows from constants and shapes, got "
                    f"{quote(name)}, which depends on the values of an input or a weight"
                )
        if node.operator.name == "CastLike":
            node.operator, node.inputs = OPERATORS["Cast"], node.inputs[:1]
        node.is_static = not node.operator.reads_values or (
            self._static.issuperset(node.reads) and not is_random(node)
        )
        if node.is_static:
            self._static.update(node.outputs)
        node.is_fixed = self._fixed.issuperset(node.reads)
        if node.is_fixed:
            self._fixed.update(node.outputs)

    def _can_drop(self, node: Node) -> bool:
        model, name = self._model, node.operator.name
        if (
            name == "Identity"
            or (name == "Cast" and node.dtypes[0] == model.dtypes[node.inputs[0]])
            or (name == "Dropout" and len(node.outputs) == 1 and not is_random(node))
        ):
            self._same[node.outputs[0]] = node.inputs[0]
            return True
        if not node.is_static or not all(node.outputs):
            return False
        if not node.known and all(each in model.constants for each in node.inputs):
            arrays = [model.constants[each] for each in node.inputs]
            if (result := folding.shortcut(node, arrays, node.attrs)) is not None:
                model.constants[node.outputs[0]] = result
                return True
        key = (name, node.inputs, repr((node.known, node.attrs)), node.dtypes)
        return self._is_repeat(key, node.outputs)

    def _is_repeat(self, key: Hashable, names: tuple[str, ...]) -> bool:
        first = self._seen.setdefault(key, names)
        self._same.update(zip(names, first, strict=True))
        return first is not names


def is_random(node: Node) -> bool:
    return node.operator.name == "Dropout" and (
        "training_mode" in node.known or any(node.attrs.get("training_mode", ()))
    )


def _drop_dead_nodes(model: Model) -> None:
    needed, kept = set(model.outputs.values()), []
    for node in reversed(model.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.reads)
            kept.append(node)
    model.nodes = kept[::-1]
    model.constants = {name: values for name, values in model.constants.items() if name in needed}


def _mark_what_decides_shapes(model: Model) -> None:
    deciding: set[str] = set()
    for node in reversed(model.nodes):
        deciding.update(node.known.values())
        if node.operator.reads_values and not deciding.isdisjoint(node.outputs):
            node.decides_shapes = True
            deciding.update(node.reads)
