"""Which node of a graph or a model each tensor came from, for profiles and for finding NaNs."""

import bisect


class Origins:
    """Maps tensors to nodes. Tensors are numbered as they are made, so each node has one range."""

    def __init__(self) -> None:
        self._first_ids = [0]
        self._nodes = ["the inputs"]

    def begin(self, node: str, first_id: int) -> None:
        self._first_ids.append(first_id)
        self._nodes.append(node)

    def of(self, tensor_id: int) -> str:
        return self._nodes[bisect.bisect_right(self._first_ids, tensor_id) - 1]
