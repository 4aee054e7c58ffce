"""A model that has been read and checked, in the form that is lowered for each new shape."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opserve_kernels.dtypes import HostArray, Spec
from opserve_kernels.errors import OpError, quote
from opserve_kernels.onnx.tensors import DeclaredShape


class FileError(OpError):
    """A fault in the file itself, which would occur whatever the inputs' sizes."""


class Operator(NamedTuple):
    name: str
    lower: Callable[..., Any]  # (context, *tensors, **attributes) to one result or several
    known: tuple[str, ...] = ()  # inputs that it takes as attributes, since shapes depend on them
    reads_values: bool = True  # false if it reads only its input's shape


@dataclass(slots=True, eq=False)
class Node:
    operator: Operator
    name: str
    inputs: tuple[str, ...]  # "" where an optional one is left out, as in `outputs`
    known: dict[str, str]  # the value that gives each of the operator's `known` attributes
    outputs: tuple[str, ...]
    attrs: dict[str, Any]
    dtypes: tuple[str, ...] = ()  # of the outputs
    number: int = 0  # its place in the file
    is_static: bool = False  # it depends only on constants and shapes
    is_fixed: bool = False  # it depends only on constants and weights
    decides_shapes: bool = False  # so it must be worked out while lowering
    # The nodes that a fused pattern replaced. They are lowered instead if its operator returns
    # None.
    spelling: tuple["Node", ...] = ()

    @property
    def reads(self) -> list[str]:
        return [name for name in (*self.inputs, *self.known.values()) if name]

    @property
    def label(self) -> str:
        return f"node {quote(self.name) if self.name else self.number} ({self.operator.name})"


@dataclass
class Model:
    opset: int
    node_count: int  # in the file
    producer: str = ""
    inputs: list[str] = field(default_factory=list)
    defaulted: list[str] = field(default_factory=list)  # inputs that are otherwise constants
    initializers: set[str] = field(default_factory=set)
    outputs: dict[str, str] = field(default_factory=dict)  # each one's value
    weights: dict[str, Spec] = field(default_factory=dict)
    constants: dict[str, HostArray] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)  # in an order that runs
    dtypes: dict[str, str] = field(default_factory=dict)  # of every value
    shapes: dict[str, DeclaredShape] = field(default_factory=dict)  # as declared

    @functools.cached_property
    def sources(self) -> Mapping[str, int]:
        """By value, a bit for each input that it follows from. Simplify the model first."""
        bits = {name: 1 << number for number, name in enumerate(self.inputs)}
        for node in (each for whole in self.nodes for each in (*whole.spelling, whole)):
            read = functools.reduce(int.__or__, (bits.get(name, 0) for name in node.reads), 0)
            bits.update(dict.fromkeys(node.outputs, read))
        return bits


def producers(nodes: list[Node]) -> Mapping[str, Node]:
    return {name: node for node in nodes for name in node.outputs if name}
