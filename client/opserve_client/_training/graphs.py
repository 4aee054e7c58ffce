"""The graphs that a trainer passes to the user's loss and model functions.

A stored op that is called in one is pinned to a version, and is given the trained weights in place
of its stored ones.
"""

from collections.abc import Mapping
from typing import Any

from opserve_client._arrays import check_by_name
from opserve_client._errors import invalid
from opserve_client._graph import Graph, NodeOutputs
from opserve_client._training.weights import Weights, derived_seed, stored_name
from opserve_client._types import TensorLike, Weight
from opserve_client._values import Value


class InferenceGraph(Graph):
    """A graph with dropout off. `is_merged` means that the workspace holds merged LoRA weights."""

    def __init__(self, weights: Weights, *, is_merged: bool = False) -> None:
        super().__init__()
        self._weights = weights
        self._is_merged = is_merged
        self._tuned: dict[tuple[str, str], Value] = {}  # a model may be called more than once

    def call(
        self,
        op: str,
        inputs: Mapping[str, Value | TensorLike | None],
        attrs: Mapping[str, Any] | None = None,
    ) -> NodeOutputs:
        check_by_name("inputs", inputs)
        check_by_name("attrs", attrs := {} if attrs is None else attrs)
        description = self._weights.describe(op)
        given = {
            port: Weight(self._pin(x.op), x.name) if isinstance(x, Weight) else x
            for port, x in inputs.items()
            if x is not None
        }
        for weight in description.get("weights", ()):
            if weight not in given and self._is_tuned(description["name"], weight):
                given[weight] = self._value(description["name"], weight)
        if {"seed", "is_test"} <= {attr["name"] for attr in description["attrs"]}:
            attrs = self._random(attrs)
        return super().call(self._pin(op), given, attrs)

    def _pin(self, op: str) -> str:
        return self._weights.pinned(op)

    def _is_tuned(self, op: str, weight: str) -> bool:
        return (op, weight) in self._weights.tuned

    def _value(self, op: str, weight: str) -> Value:
        if self._is_merged:
            return self.stored(stored_name(op, weight))
        if (op, weight) not in self._tuned:
            self._tuned[op, weight] = self._weights.value(self, op, weight)
        return self._tuned[op, weight]

    def _random(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        return {**attrs, "seed": 0, "is_test": True}


class LossGraph(InferenceGraph):
    """A graph that records which workspace tensors the loss reads and keeps.

    Each random node gets its own seed, and the step count is the offset. So a given step draws the
    same masks every time that it is run.
    """

    def __init__(self, weights: Weights, seed: int) -> None:
        super().__init__(weights)
        self.read: dict[str, None] = {}
        self.kept: dict[str, None] = {}
        self.has_condition = False
        self._seed = seed
        self._random_nodes = 0

    def stored(self, name: str) -> Value:
        value = super().stored(name)
        self.read[name] = None
        return value

    def keep(self, name: str, value: Value) -> None:
        super().keep(name, value)
        self.kept[name] = None

    def keep_if(self, condition: Value) -> None:
        if self.has_condition:
            raise invalid("keep_if: the trainer decides which steps are kept, so a loss cannot")
        super().keep_if(condition)
        self.has_condition = True

    def _pin(self, op: str) -> str:
        name, _, fingerprint = (pinned := super()._pin(op)).partition("@")
        if "fingerprint" in self._weights.describe(op):
            self._weights.fingerprints[name] = fingerprint
        return pinned

    def _is_tuned(self, op: str, weight: str) -> bool:
        if not super()._is_tuned(op, weight):
            self._weights.consider_weight(op, weight)
        return super()._is_tuned(op, weight)

    def _random(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        self._random_nodes += 1
        seed = attrs.get("seed")
        return {
            **attrs,
            "seed": derived_seed(self._seed, self._random_nodes) if seed is None else seed,
        }
