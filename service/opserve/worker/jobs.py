"""What a front end asks of a worker, and what it hears back. Tensors travel separately."""

import marshal
from collections.abc import Mapping
from typing import Any, NamedTuple

from opserve_kernels.dtypes import Spec
from opserve_kernels.graph.model import Graph, Node
from opserve_kernels.ops.recipe import Recipe


class WorkerConfig(NamedTuple):
    gpu: int | None  # None: the CPU
    cpu_backend: str | None
    threads: int | None
    max_workspace_bytes: int | None
    plugins: tuple[Recipe, ...] = ()


class Access(NamedTuple):
    workspace: str
    request_id: str
    if_version: int | None = None
    layout: int | None = None  # the WorkspaceState.layout that the front end knows


class Uses(NamedTuple):
    """Of stored ops. Each version has a folder of its own, which stands for it in every cache."""

    folders: list[str]  # of the nodes' ops
    weights: dict[str, tuple[str, str]]  # an input, to the folder and name of the weight that it is


def pack_structure(graph: Graph, specs: Mapping[str, Spec], uses: Uses) -> bytes:
    """What decides a program. Unlike pickle, marshal gives equal values the same bytes."""
    inputs = [(name, *spec) for name, spec in specs.items()]
    return marshal.dumps(([*map(tuple, graph.nodes)], graph[1:], inputs, *uses), 2)


def unpack_structure(structure: bytes) -> tuple[Graph, dict[str, Spec], Uses]:
    nodes, rest, inputs, *uses = marshal.loads(structure)
    specs = {name: Spec(dtype, shape) for name, dtype, shape in inputs}
    return Graph(tuple(map(Node._make, nodes)), *rest), specs, Uses(*uses)


class Run(NamedTuple):
    """The two packed parts mostly repeat from call to call, and are recognised by their bytes."""

    structure: bytes
    attrs: bytes  # a pickled list, with a dict for each node
    refs: dict[str, str]  # an input, to the workspace tensor that it is
    keep: dict[str, str]  # a workspace tensor, to the result that it becomes
    access: Access | None
    keep_if: str | None = None  # a result: one bool, without which nothing is kept


class Create(NamedTuple):
    workspace: str
    ttl: float


class Describe(NamedTuple):
    access: Access


class Delete(NamedTuple):
    access: Access
    tensor: str | None = None  # None: the whole workspace


class FindMissing(NamedTuple):
    """Asks without touching the workspaces, so that they still expire."""

    workspaces: list[str]


Chore = Create | Describe | Delete | FindMissing
Job = Run | Chore


class WorkspaceState(NamedTuple):
    ttl: float
    version: int
    layout: int  # changes whenever a tensor's name, dtype or shape does
    tensors: dict[str, Spec] | None  # None: as the front end knows them


class Answer(NamedTuple):
    problem: tuple[str, str, dict[str, Any]] | None = None  # a ProblemError's arguments
    workspace: WorkspaceState | None = None
    is_stale: bool = False  # the job assumed another layout, and did not run
    missing: tuple[str, ...] = ()
    seconds: float = 0
    kept: bool | None = None  # for a job with `keep_if`
    profile: list[dict[str, Any]] | None = None  # as the reply has it


class Hello(NamedTuple):
    pid: int
    backend: str
    description: str
    note: str | None  # why the back end is a fallback
    runs_tiles: bool


class Usage(NamedTuple):
    device_bytes: int = 0
    workspace_bytes: int = 0
    workspaces: int = 0
    is_compiling: bool = False  # which may take long, and is not being stuck
