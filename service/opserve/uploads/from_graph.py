"""Store a graph, with the tensors that it reads as its weights."""

import functools
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from opserve.caller import Caller
from opserve.calls.call import check_tensor_names, copy_call, names_in, parse_graph
from opserve.calls.dispatch import Dispatcher
from opserve.offload import run_work
from opserve.problems import invalid
from opserve.schema.envelopes import Computing, Name, Names, Versioned, split_names
from opserve.state.versions import GRAPH, GraphFile, op_of_graph, registry_with, write_version
from opserve.store.changes import Change, Storing
from opserve.store.records import Entry
from opserve.store.snapshot import Snapshot, plain_name
from opserve.store.store import disk_errors
from opserve.uploads.limits import UploadSlots, check_size
from opserve.workspaces.registry import WorkspaceRegistry
from opserve_client.wire import lists
from opserve_client.wire.message import Array, BareList, Ref, Tensor, label
from opserve_kernels.dtypes import spec_of
from opserve_kernels.errors import quote
from opserve_kernels.graph.lists import dtypes_in_graph
from opserve_kernels.graph.model import Graph

_DEFINING = {"arguments", "outputs", "backward"}
_OPTIONS = ("timeout", "if_version", "workspace")


def _named_as_they_are(value: object) -> object:
    names = split_names(value)
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        return {name: name for name in names}
    return names


class StoredGraphFields(Storing, Versioned):
    arguments: Names = Field(default_factory=list, description="The values that callers give.")
    nodes: list[Any] = Field(default_factory=list, description="In an order that runs.")
    outputs: Annotated[dict[Name, Name], BeforeValidator(_named_as_they_are)] = Field(
        min_length=1,
        fail_fast=True,
        description="The values that it returns: a list, or an object that names each.",
    )
    backward: Name | None = Field(None, description="The value whose sum NAME@GRAD differentiates.")
    workspace: Name | None = Field(None, description="The id of a workspace to copy weights from.")


class GraphWriter:
    def __init__(self, dispatcher: Dispatcher, workspaces: WorkspaceRegistry) -> None:
        self._dispatcher = dispatcher
        self._workspaces = workspaces
        self._slots = UploadSlots()

    async def put(
        self, change: Change, given: Mapping[str, Tensor], fields: StoredGraphFields, caller: Caller
    ) -> Snapshot:
        store, lease = change.store, change.lease
        names = await run_work(lease, lambda: names_in(given, fields.nodes), is_long=True)
        snapshot = await store.pin(lease, names, caller.team)

        def parse() -> tuple[Graph, dict[str, str], GraphFile]:
            check_tensor_names(given)
            if twice := given.keys() & fields.arguments:
                raise invalid(f"arguments: expected no name of inputs, got {quote(twice.pop())}")
            nodes, _ = parse_graph(snapshot, fields.nodes, store.settings.max_nodes)
            renamed = _lasting_names(snapshot, [node.op for node in nodes])
            written = [
                {**node, "op": _written(snapshot, renamed, parsed.op)}
                for node, parsed in zip(fields.nodes, nodes, strict=True)
            ]
            file = GraphFile(nodes=written, **fields.model_dump(include=_DEFINING))
            return Graph(nodes, tuple(fields.outputs.values()), fields.backward), renamed, file

        graph, renamed, file = await run_work(lease, parse, is_long=True)
        copied = await self._copy_references(snapshot, graph, given, fields, caller)
        uses = {name: snapshot.versions[key] for key, name in renamed.items()}

        as_arrays = functools.partial(_as_arrays, snapshot, graph, {**given, **copied}, change)
        weights = await run_work(lease, as_arrays, is_long=True)
        nbytes = sum(array.nbytes for array in weights.values())
        check_size(change.name, nbytes, store.settings.stored_bytes)

        def write(folder: Path) -> list[Entry]:
            specs = {name: spec_of(array) for name, array in weights.items()}
            known = registry_with(store.builtin.ops, uses)
            op_of_graph(change.name, known, file, specs)  # raises if the graph is invalid
            definition = file.model_dump_json().encode()
            with disk_errors():
                write_version(
                    folder, change.name, GRAPH, definition, weights, uses, sync=change.is_durable
                )
            used = [snapshot.kept(key) for key in renamed]
            return [*(entry for kept in used for entry in kept.inner), *used]

        async with self._slots.taken_by(caller.team.owner):
            folder = await store.new_folder(lease)
            writing = functools.partial(run_work, lease, lambda: write(folder), is_long=True)
            inner = await change.write(folder, nbytes, writing)
            return await change.commit(folder, inner)

    async def _copy_references(
        self,
        snapshot: Snapshot,
        graph: Graph,
        given: Mapping[str, Tensor],
        fields: StoredGraphFields,
        caller: Caller,
    ) -> dict[str, Array]:
        """Copy the weights that refer to one version of the workspace, or to other ops' weights."""
        refs = {name: tensor for name, tensor in given.items() if isinstance(tensor, Ref)}
        options = Computing.parse((name, getattr(fields, name)) for name in _OPTIONS)
        if fields.workspace is None:
            call = copy_call(snapshot, refs, options)
            return (await self._dispatcher.run(call, caller, _any_reply)).outputs if refs else {}
        async with self._workspaces.open(
            fields.workspace, caller, fields.if_version, is_change=False
        ) as space:
            await space.refresh()
            unbound = set(graph.free_names()) - given.keys() - set(fields.arguments)
            refs |= {name: Ref(name) for name in space.tensors if name in unbound}
            call = copy_call(snapshot, refs, options)
            return (await self._dispatcher.run_in(space, call, caller, _any_reply)).outputs


def _lasting_names(snapshot: Snapshot, resolved: list[str]) -> dict[str, str]:
    """The name in the graph's file of each stored op that it uses. It has no version's number,
    which would make the fingerprint depend on the service's history."""
    keys = snapshot.keys_of(dict.fromkeys(resolved))
    counts = Counter(map(plain_name, {snapshot.key_of(name) or name for name in resolved}))
    return {
        key: name
        if counts[name := plain_name(key)] == 1
        else f"{name}@{snapshot.versions[key].checksum}"
        for key in keys
    }


def _written(snapshot: Snapshot, renamed: Mapping[str, str], resolved: str) -> str:
    key = snapshot.key_of(resolved)
    return renamed[key] + resolved.removeprefix(key) if key else resolved


def _any_reply(_specs: object) -> None:
    """Accept any outputs, since they are written to a file and not to a reply."""


def _as_arrays(
    snapshot: Snapshot, graph: Graph, tensors: Mapping[str, Tensor], change: Change
) -> dict[str, Array]:
    bare = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, BareList)}
    numbers = {name: each.values for name, each in bare.items()}
    dtypes = dtypes_in_graph(snapshot.ops, graph, numbers, {})
    return {
        name: lists.to_array(label(name), tensor, dtypes[name], change.lease)
        if isinstance(tensor, BareList)
        else tensor
        for name, tensor in tensors.items()
        if not isinstance(tensor, Ref)
    }
