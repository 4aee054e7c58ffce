"""Find a tree of operators among a model's nodes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import ml_dtypes

from opserve_kernels.dtypes import FLOATS
from opserve_kernels.onnx.model import Model, Node, producers

_COMMUTATIVE = ("Add", "Mul")
_finfo: Any = ml_dtypes.finfo  # NumPy's, and bfloat16 too


class Apply:
    """A value that one operator makes from values that match `inputs`."""

    def __init__(self, operator: str, *inputs: "Pattern") -> None:
        self.operator = operator
        self.inputs = inputs


class Either:
    """A choice of patterns. The first that leads to a match is used."""

    def __init__(self, *choices: "Pattern") -> None:
        self.choices = choices


class Static(NamedTuple):
    """Like a name, for a value that depends only on constants and shapes."""

    name: str


# A name matches any value, and the same one each time. A number matches a constant of that value.
Pattern = Apply | Either | Static | str | float


class Match(NamedTuple):
    values: dict[str, str]  # by the names in the pattern
    nodes: frozenset[Node]

    def nodes_of(self, operator: str) -> list[Node]:
        return [node for node in self.nodes if node.operator.name == operator]


class Matcher:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._producers = producers(model.nodes)
        self._outputs = set(model.outputs.values())
        self._readers: defaultdict[str, set[Node]] = defaultdict(set)
        for node in model.nodes:
            for name in node.reads:
                self._readers[name].add(node)

    def matches(self, pattern: Pattern, root: Node) -> Iterator[Match]:
        """The matches that end in `root`, and whose intermediate results nothing else uses."""
        for match in self._value(pattern, root.outputs[0], Match({}, frozenset())):
            inner = [node.outputs[0] for node in match.nodes - {root}]
            is_private = all(self._readers[name] <= match.nodes for name in inner)
            if is_private and {*match.values.values()}.isdisjoint(inner):
                yield from [match] if self._outputs.isdisjoint(inner) else []

    def number(self, name: str) -> float | None:
        """The value of a constant with one element."""
        values = self._model.constants.get(name)
        return None if values is None or values.size != 1 else float(values.item())

    def _value(self, pattern: Pattern, name: str, match: Match) -> Iterator[Match]:
        node = self._producers.get(name)
        if isinstance(pattern, Apply):
            if node and node.operator.name == pattern.operator and not node.is_static:
                match = match._replace(nodes=match.nodes | {node})
                yield from self._values(pattern.inputs, node.inputs, match)
                if pattern.operator in _COMMUTATIVE and node.inputs[0] != node.inputs[1]:
                    yield from self._values(pattern.inputs, node.inputs[::-1], match)
        elif isinstance(pattern, Either):
            for choice in pattern.choices:
                yield from self._value(choice, name, match)
        elif isinstance(pattern, Static):
            if node.is_static if node else name in self._model.constants:
                yield from self._value(pattern.name, name, match)
        elif isinstance(pattern, str):
            if match.values.get(pattern, name) == name:
                yield match._replace(values=match.values | {pattern: name})
        elif (number := self.number(name)) is not None:
            dtype = self._model.constants[name].dtype
            # A constant such as √2 has been rounded, but one such as 2 must be exact.
            is_rounded = dtype.name in FLOATS and pattern * 2 % 1
            error = float(_finfo(dtype).eps) * pattern if is_rounded else 0
            if abs(number - pattern) <= error:
                yield match

    def _values(
        self, patterns: Sequence[Pattern], names: Sequence[str], match: Match
    ) -> Iterator[Match]:
        if not patterns:
            yield match
            return
        for further in self._value(patterns[0], names[0], match):
            yield from self._values(patterns[1:], names[1:], further)
