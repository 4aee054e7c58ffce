"""A call's attributes, as its worker and its reply get them."""

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from opserve_kernels.ops.attrs import Attrs, RandomAttrs


class UsedAttrs(NamedTuple):
    by_node: list[dict[str, Any]]  # nodes that share an `Attrs` share a dict
    drawn: dict[int, RandomAttrs]  # the nodes whose seeds the service chooses
    lack_offsets: list[int]  # the random nodes that take the request's offset

    @classmethod
    def of(cls, attrs: Sequence[Attrs]) -> "UsedAttrs":
        by_node, drawn = [], {}
        shared: dict[int, dict[str, Any]] = {}
        for index, each in enumerate(attrs):
            if (values := shared.get(id(each))) is None:
                values = shared[id(each)] = each.as_used()
                if isinstance(each, RandomAttrs) and each.has_drawn_seed:
                    drawn[index] = each
            by_node.append(values)
        lacking = [n for n, a in enumerate(attrs) if isinstance(a, RandomAttrs) and not a.offset]
        return cls(by_node, drawn, lacking)

    def pickled(self) -> bytes:
        return pickle.dumps(self.by_node)

    def with_new_seeds(self) -> "UsedAttrs":
        by_node = self.by_node.copy()
        for index, attrs in self.drawn.items():
            by_node[index] = attrs.with_drawn_seed().as_used()
        return self._replace(by_node=by_node)

    def with_offset(self, offset: int) -> "UsedAttrs":
        by_node = self.by_node.copy()
        for index in self.lack_offsets:
            by_node[index] = {**by_node[index], "offset": offset}
        return self._replace(by_node=by_node)
