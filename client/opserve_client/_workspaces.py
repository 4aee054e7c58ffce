"""Named tensors that stay on a worker's device between calls."""

import os
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Self

from opserve_client import _saving
from opserve_client._graph import Graph
from opserve_client._graph_requests import GraphRun, Shapes
from opserve_client._transport import AsyncTransport, Transport
from opserve_client._types import Reply, Stored, TensorLike
from opserve_client._workspace_flows import WorkspaceFlows
from opserve_client.wire.message import Array


class _Handle:
    def __init__(self, flows: WorkspaceFlows) -> None:
        self._flows = flows

    @property
    def id(self) -> str:
        return self._flows.id

    @property
    def device(self) -> str:
        return self._flows.device

    @property
    def version(self) -> int:
        """The number of changes made to it, as last heard."""
        return self._flows.version

    def ref(self, name: str) -> Stored:
        """One of its tensors as an input to an op method, so that it need not be sent."""
        return Stored(self.id, name)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {self.device}, version {self.version}>"


class Workspace(_Handle, MutableMapping[str, Array]):
    """A mapping from names to arrays, each access to which is a request. From `Client.workspace`.

    Leaving its `with` block deletes it, unless it was opened by id, or it has a checkpoint and the
    block ended by an exception.
    """

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, flows: WorkspaceFlows, transport: Transport) -> None:
        super().__init__(flows)
        self._run = transport.run

    def __getitem__(self, name: str) -> Array:
        return self.fetch([name])[name]

    def __setitem__(self, name: str, value: TensorLike) -> None:
        self.update({name: value})

    def __delitem__(self, name: str) -> None:
        self.remove(name)

    def __iter__(self) -> Iterator[str]:
        return iter(list(self.describe()["tensors"]))

    def __len__(self) -> int:
        return len(self.describe()["tensors"])

    def __contains__(self, name: object) -> bool:
        return name in self.describe()["tensors"]

    def describe(self) -> dict[str, Any]:
        """Its id, device, ttl, version and bytes, and each tensor's dtype and shape."""
        return self._run(self._flows.describe())

    def update(self, tensors: Any = (), /, **more: TensorLike) -> None:
        """Add or replace tensors, all in one request."""
        self._run(self._flows.update(dict(tensors, **more)))

    def fetch(self, names: Iterable[str] | None = None) -> dict[str, Array]:
        """Read some tensors, by default all, in one request."""
        return self._run(self._flows.fetch(names))

    def remove(self, name: str) -> None:
        self._run(self._flows.remove(name))

    def run(
        self,
        graph: Graph,
        inputs: Mapping[str, TensorLike] | None = None,
        attrs: Mapping[str, Any] | None = None,
        *,
        if_version: int | None = None,
        offset: int = 0,
        timeout: float | None = None,
        check_nan: bool = False,
        profile: bool = False,
    ) -> Reply:
        """Run a graph that reads and keeps this workspace's tensors."""
        run = GraphRun(graph, inputs, attrs, offset, check_nan=check_nan, profile=profile)
        return self._run(self._flows.run(run, if_version, timeout))

    def shapes(
        self,
        graph: Graph,
        inputs: Mapping[str, TensorLike] | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> Shapes:
        """The dtype and shape that each value would have in `run`. Nothing is computed."""
        return self._run(self._flows.shapes(GraphRun(graph, inputs, attrs)))

    def put(
        self,
        name: str,
        graph: Graph,
        *,
        batch: bool | None = None,
        share: bool | None = None,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """Store a graph as an op. The tensors that it reads here are copied, as its weights."""
        return self._run(self._flows.put(name, graph, timeout, batch=batch, share=share))

    def save(
        self,
        path: str | os.PathLike[str],
        metadata: Mapping[str, str] | None = None,
        *,
        names: Iterable[str] | None = None,
    ) -> None:
        """Write some tensors of one version, by default all, to a safetensors file. That is
        replaced whole or not at all."""
        self._run(_saving.save(self._flows, path, metadata, names))

    def load(self, path: str | os.PathLike[str]) -> dict[str, str]:
        """Add or replace the tensors of a safetensors file, or of the shards that an `index.json`
        lists. Returns the file's metadata, which `save` takes."""
        return self._run(_saving.load(self._flows, path))

    def checkpoint(self) -> dict[str, Any]:
        """Save this version in the service's state folder. Returns what `describe` does, with
        `checkpoint_version`."""
        return self._run(self._flows.checkpoint())

    def restore(self, *, if_version: int | None = None) -> dict[str, Any]:
        """Go back to the last checkpoint. A workspace that is not lost must be at `if_version`, by
        default the `version` last heard. Returns as `checkpoint`."""
        return self._run(self._flows.restore(if_version))

    def close(self) -> None:
        """Delete the workspace, and any checkpoint."""
        self._run(self._flows.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, failure: BaseException | None, _traceback: object) -> None:
        self._run(self._flows.leave(failure))


class AsyncWorkspace(_Handle):
    """`Workspace`'s methods, awaited. It is no mapping, since `[]` cannot wait."""

    def __init__(self, flows: WorkspaceFlows, transport: AsyncTransport) -> None:
        super().__init__(flows)
        self._run = transport.run

    async def describe(self) -> dict[str, Any]:
        return await self._run(self._flows.describe())

    async def update(self, tensors: Any = (), /, **more: TensorLike) -> None:
        await self._run(self._flows.update(dict(tensors, **more)))

    async def fetch(self, names: Iterable[str] | None = None) -> dict[str, Array]:
        return await self._run(self._flows.fetch(names))

    async def remove(self, name: str) -> None:
        await self._run(self._flows.remove(name))

    async def run(
        self,
        graph: Graph,
        inputs: Mapping[str, TensorLike] | None = None,
        attrs: Mapping[str, Any] | None = None,
        *,
        if_version: int | None = None,
        offset: int = 0,
        timeout: float | None = None,
        check_nan: bool = False,
        profile: bool = False,
    ) -> Reply:
        run = GraphRun(graph, inputs, attrs, offset, check_nan=check_nan, profile=profile)
        return await self._run(self._flows.run(run, if_version, timeout))

    async def shapes(
        self,
        graph: Graph,
        inputs: Mapping[str, TensorLike] | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> Shapes:
        return await self._run(self._flows.shapes(GraphRun(graph, inputs, attrs)))

    async def put(
        self,
        name: str,
        graph: Graph,
        *,
        batch: bool | None = None,
        share: bool | None = None,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        return await self._run(self._flows.put(name, graph, timeout, batch=batch, share=share))

    async def save(
        self,
        path: str | os.PathLike[str],
        metadata: Mapping[str, str] | None = None,
        *,
        names: Iterable[str] | None = None,
    ) -> None:
        await self._run(_saving.save(self._flows, path, metadata, names))

    async def load(self, path: str | os.PathLike[str]) -> dict[str, str]:
        return await self._run(_saving.load(self._flows, path))

    async def checkpoint(self) -> dict[str, Any]:
        return await self._run(self._flows.checkpoint())

    async def restore(self, *, if_version: int | None = None) -> dict[str, Any]:
        return await self._run(self._flows.restore(if_version))

    async def close(self) -> None:
        await self._run(self._flows.close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, _kind: object, failure: BaseException | None, _traceback: object
    ) -> None:
        await self._run(self._flows.leave(failure))
