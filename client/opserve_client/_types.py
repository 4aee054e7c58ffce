"""The values that pass between a program and the SDK."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from numpy.typing import ArrayLike

from opserve_client.wire.message import Array


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...


@dataclass(frozen=True)
class Stored:
    """A tensor in a workspace, as an input to a call."""

    workspace: str
    name: str


TensorLike = ArrayLike | SupportsDLPack | Stored


@dataclass(frozen=True)
class Value:
    """A tensor in a graph, which exists only while the graph runs."""

    name: str
    graph: object = field(repr=False)


@dataclass(frozen=True)
class Attr:
    """An attribute in a graph whose value is given on each run."""

    name: str


@dataclass(frozen=True)
class Reply:
    outputs: dict[str, Array]
    attrs: Any  # as used, seed included: a dict for an op, a list of them for a graph
    device: str
    backend: str
    request_id: str
    version: int | None = None  # the workspace's, if there is one
