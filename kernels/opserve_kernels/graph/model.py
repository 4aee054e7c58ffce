"""A graph's structure. It is hashable and lacks the attributes that are read at run time, so it
and its inputs' shapes identify a program."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

GRAD_SUFFIX = "@GRAD"

Ports = tuple[tuple[str, str], ...]  # (the op's name for an input or output, the value's name)


class Node(NamedTuple):
    op: str
    inputs: Ports
    outputs: Ports
    structure: Hashable  # Attrs.structure()
    label: str | None = None  # the caller's own, for errors and profiles


class Graph(NamedTuple):
    nodes: tuple[Node, ...]
    wanted: tuple[str, ...]
    backward: str | None = None
    is_single_op: bool = False
    wants_all: bool = False  # every output that its one op gives for these inputs
    check_nan: bool = False
    profile: bool = False
    # Values that are kept and not returned, each with the input that it replaces in the workspace.
    replaces: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of_op(
        cls, op: str, inputs: Iterable[str], outputs: Iterable[str] | None, structure: Hashable
    ) -> "Graph":
        """One op, whose values are named after its inputs and outputs. None wants them all."""
        wanted = tuple(outputs or ())
        node = Node(op, tuple([(n, n) for n in inputs]), tuple([(n, n) for n in wanted]), structure)
        return cls((node,), wanted, is_single_op=True, wants_all=outputs is None)

    def label(self, index: int) -> str:
        node = self.nodes[index]
        return node.op if self.is_single_op else node_label(index, node.op, node.label)

    def free_names(self) -> list[str]:
        """The values that the graph mentions and does not compute."""
        mentioned = [value for node in self.nodes for _, value in node.inputs] + list(self.wanted)
        if self.backward is not None:
            mentioned = [name.removesuffix(GRAD_SUFFIX) for name in (*mentioned, self.backward)]
        computed = {value for node in self.nodes for _, value in node.outputs}
        return [name for name in dict.fromkeys(mentioned) if name not in computed]


def node_label(index: int, op: str | None, label: str | None) -> str:
    return f"{f'{label}: ' if label else ''}node {index}{f' ({op})' if op else ''}"
