"""Where a run's time went."""

from collections import defaultdict
from typing import NamedTuple

_MOST_NODES = 3


class Kernel(NamedTuple):
    nodes: list[str]  # those that were fused into it
    kind: str
    ms: float


class Profile(list[Kernel]):
    """A run's kernels, in order. It prints as a table."""

    def table(self, rows: int | None = 20) -> str:
        """The time of each kind of kernel, and then the slowest `rows`. With None, all of them.
        Kernels of the same kind and nodes share a row."""
        total = sum(kernel.ms for kernel in self)
        by_kind: defaultdict[str, list[float]] = defaultdict(list)
        by_nodes: defaultdict[str, list[float]] = defaultdict(list)
        for kernel in self:
            by_kind[kernel.kind].append(kernel.ms)
            by_nodes[f"{kernel.kind:9}  {_described(kernel.nodes)}"].append(kernel.ms)

        def line(what: str, times: list[float]) -> str:
            share = sum(times) / total if total else 0
            return f"{sum(times):10.3f}  {share:6.1%}  {len(times):7}  {what}"

        kinds, nodes = (
            sorted(groups.items(), key=lambda group: -sum(group[1]))
            for groups in (by_kind, by_nodes)
        )
        if rows is not None and len(nodes) > rows:
            nodes[rows:] = [("the rest", [ms for _, times in nodes[rows:] for ms in times])]
        return "\n".join(
            [
                f"{'ms':>10}  {'share':>6}  kernels  {'kind':9}  nodes",
                line("all", [kernel.ms for kernel in self]),
                *(line(*group) for group in kinds),
                "",
                *(line(*group) for group in nodes),
            ]
        )

    def __repr__(self) -> str:
        return self.table()


def _described(nodes: list[str]) -> str:
    """Describe a kernel's nodes. The path to a node inside a model is given only once."""
    shown, path = [], None
    for node in nodes[:_MOST_NODES]:
        outer, _, last = node.rpartition(": ")
        shown.append(last if outer == path else node)
        path = outer
    more = len(nodes) - _MOST_NODES
    return ", ".join(shown) + f" and {more} more" * (more > 0)
