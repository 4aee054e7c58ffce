"""What a workspace does, as flows that the sync and async classes both run."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from opserve_client import _errors as errors
from opserve_client._arrays import as_tensors
from opserve_client._files import replacing
from opserve_client._graph import GraphRun
from opserve_client._protocol import (
    Ask,
    Flow,
    Response,
    Session,
    path_segment,
    read_json,
    read_reply,
    read_tensors,
)
from opserve_client._types import Reply, TensorLike
from opserve_client.wire.message import DTYPES, Array

# `save` and `load` move about this much in each request, to stay inside the service's limits.
BATCH_BYTES = 256 << 20
BATCH_TENSORS = 32


def create(session: Session, device: str | None, ttl: float | None) -> Flow["WorkspaceFlows"]:
    fields = {
        name: value for name, value in (("device", device), ("ttl", ttl)) if value is not None
    }
    response = yield from session.send(Ask("POST", "/workspaces", fields, can_repeat=False))
    return WorkspaceFlows(session, read_json(response), is_owned=True)


def attach(session: Session, workspace_id: str) -> Flow["WorkspaceFlows"]:
    response = yield from session.send(Ask("GET", f"/workspaces/{path_segment(workspace_id)}"))
    return WorkspaceFlows(session, read_json(response), is_owned=False)


class WorkspaceFlows:
    def __init__(self, session: Session, description: Mapping[str, Any], *, is_owned: bool) -> None:
        self.id: str = description["id"]
        self.device: str = description["device"]
        self.version: int = description["version"]
        self.is_owned = is_owned
        self._session = session
        self._path = f"/workspaces/{self.id}"

    def _change(self, ask: Ask, if_version: int | None) -> Flow[Response | None]:
        """Every change names the version that it applies to, so a retry cannot apply it twice.
        Returns None if the change was made and its reply was lost."""
        attempts = self._session.begin(ask)
        while True:
            version = self.version if if_version is None else if_version
            try:
                versioned = ask._replace(query={"if_version": version})
                response = yield from self._session.send(versioned, attempts)
            except errors.VersionConflictError as conflict:
                self.version = conflict.version
                if conflict.last_request_id == attempts.request_id:
                    return None
                # Someone else made a change. Going on is safe only if no try of ours got through.
                if if_version is not None or attempts.may_have_run or attempts.is_late:
                    raise
            else:
                self.version = version + 1
                return response

    def describe(self) -> Flow[dict[str, Any]]:
        description: dict[str, Any] = read_json(
            (yield from self._session.send(Ask("GET", self._path)))
        )
        self.version = description["version"]
        return description

    def update(self, tensors: Mapping[str, TensorLike]) -> Flow[None]:
        if absent := [name for name, value in tensors.items() if value is None]:
            raise errors.invalid(f"{absent[0]}: expected a tensor, got None")
        if tensors:
            ask = Ask("POST", f"{self._path}/tensors", tensors=as_tensors(tensors))
            yield from self._change(ask, None)

    def fetch(
        self, names: Iterable[str] | None, version: int | None = None
    ) -> Flow[dict[str, Array]]:
        query: dict[str, Any] = {} if version is None else {"if_version": version}
        if names is not None:
            names = [names] if isinstance(names, str) else list(names)
            if odd := [name for name in names if "," in name or name != name.strip() or not name]:
                raise errors.MissingTensorError(f"no tensor is named {odd[0]!r}", "not_found", 404)
            query["names"] = ",".join(names)
        ask = Ask("GET", f"{self._path}/tensors", query)
        tensors, fields = read_tensors((yield from _missing_as_key_error(self._session.send(ask))))
        self.version = fields["version"]
        return tensors

    def remove(self, name: str) -> Flow[None]:
        ask = Ask("DELETE", f"{self._path}/tensors/{path_segment(name)}")
        yield from _missing_as_key_error(self._change(ask, None))

    def run(self, run: GraphRun, if_version: int | None, timeout: float | None) -> Flow[Reply]:
        if run.changes_workspace:
            ask = run.ask(self._session, timeout, workspace=self.id)
            response = yield from self._change(ask, if_version)
        else:
            ask = run.ask(self._session, timeout, workspace=self.id, if_version=if_version)
            response = yield from self._session.send(ask)
        if response is None:
            detail = f"the run was applied, as version {self.version}, but its outputs were lost"
            raise errors.ConnectionFailedError(detail, "reply_lost")
        reply = run.renamed(read_reply(response))
        self.version = reply.version or 0
        return reply

    def save(self, path: str | os.PathLike[str]) -> Flow[None]:
        description = yield from self.describe()
        sizes = {
            name: DTYPES[spec["dtype"]].itemsize * math.prod(spec["shape"])
            for name, spec in description["tensors"].items()
        }
        tensors: dict[str, Array] = {}
        batches = list(_batches(sizes))
        for names in batches:
            # One request is a snapshot by itself; several must all see the same version.
            if len(batches) == 1:
                tensors = yield from self.fetch(None)
            else:
                tensors |= yield from self.fetch(names, description["version"])
        with replacing(Path(path)) as scratch:
            safetensors.numpy.save_file(tensors, scratch)

    def load(self, path: str | os.PathLike[str]) -> Flow[None]:
        try:
            tensors = safetensors.numpy.load_file(path)
        except (safetensors.SafetensorError, TypeError, AttributeError) as error:
            raise errors.invalid(
                f"{os.fspath(path)}: expected a safetensors file: {error}"
            ) from None
        as_tensors(tensors)  # refuse any of them before any is stored
        for names in _batches({name: array.nbytes for name, array in tensors.items()}):
            yield from self.update({name: tensors[name] for name in names})

    def close(self) -> Flow[None]:
        with contextlib.suppress(errors.WorkspaceGoneError):
            yield from self._session.send(Ask("DELETE", self._path))


def _missing_as_key_error(flow: Flow[Any]) -> Flow[Any]:
    try:
        return (yield from flow)
    except errors.InvalidRequestError as error:
        if error.code == "not_found":
            raise errors.MissingTensorError(*error.args) from None
        raise


def _batches(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    if sum(sizes.values()) <= BATCH_BYTES:
        yield list(sizes)
        return
    batch: list[str] = []
    for name, size in sizes.items():
        if batch and (
            len(batch) == BATCH_TENSORS or size + sum(map(sizes.__getitem__, batch)) > BATCH_BYTES
        ):
            yield batch
            batch = []
        batch.append(name)
    yield batch
