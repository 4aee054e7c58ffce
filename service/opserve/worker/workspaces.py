"""The workspaces of one worker: their tensors, versions, expiry and shared quota."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from opserve.problems import ProblemError
from opserve.worker.jobs import Access, WorkspaceState
from opserve_kernels.backends.base import Array
from opserve_kernels.dtypes import Spec

MAX_TENSORS = 16_384  # in one workspace; empty tensors would otherwise escape the quota


@dataclass
class Workspace:
    ttl: float
    last_used: float = field(default_factory=time.monotonic)
    version: int = 0
    layout: int = 0
    last_request_id: str | None = None
    specs: dict[str, Spec] = field(default_factory=dict)
    arrays: dict[str, Array] = field(default_factory=dict)

    @property
    def has_expired(self) -> bool:
        return time.monotonic() - self.last_used > self.ttl

    def state(self, known_layout: int | None = None) -> WorkspaceState:
        tensors = None if known_layout == self.layout else dict(self.specs)
        return WorkspaceState(self.ttl, self.version, self.layout, tensors)


def unknown_workspace() -> ProblemError:
    return ProblemError(
        "unknown_workspace",
        "workspace: expected the id of a workspace of this API key, got one that was never made "
        "here, was deleted or has expired",
    )


class Workspaces:
    def __init__(self, quota: int) -> None:
        self.quota = quota
        self.nbytes = 0
        self.by_id: dict[str, Workspace] = {}

    def open(self, access: Access) -> Workspace:
        workspace = self.by_id.get(access.workspace)
        if workspace is None or workspace.has_expired:
            raise unknown_workspace()
        workspace.last_used = time.monotonic()
        if access.if_version not in (None, workspace.version):
            raise ProblemError(
                "version_conflict",
                f"if_version: the workspace is at version {workspace.version}, "
                f"got {access.if_version}",
                {"version": workspace.version, "last_request_id": workspace.last_request_id},
            )
        return workspace

    def check_room(self, workspace: Workspace, specs: Mapping[str, Spec]) -> None:
        if self.nbytes + _growth(workspace, specs) > self.quota:
            self.expire(spare=workspace)
        if (needed := self.nbytes + _growth(workspace, specs)) > self.quota:
            raise ProblemError(
                "out_of_memory",
                f"workspace: expected this worker's workspaces to hold at most {self.quota} bytes "
                f"(--max-workspace-bytes), but they would hold {needed}",
            )
        if len(workspace.specs) + sum(name not in workspace.specs for name in specs) > MAX_TENSORS:
            detail = f"workspace: expected at most {MAX_TENSORS} tensors, but it would hold more"
            raise ProblemError("out_of_memory", detail)

    def store(
        self,
        workspace: Workspace,
        specs: Mapping[str, Spec],
        arrays: Mapping[str, Array],
        access: Access,
    ) -> None:
        self.nbytes += _growth(workspace, specs)
        workspace.layout += any(workspace.specs.get(name) != spec for name, spec in specs.items())
        workspace.specs.update(specs)
        workspace.arrays.update(arrays)
        _record_change(workspace, access)

    def remove_tensor(self, workspace: Workspace, name: str, access: Access) -> None:
        self.nbytes -= workspace.specs.pop(name).nbytes
        del workspace.arrays[name]
        workspace.layout += 1
        _record_change(workspace, access)

    def remove(self, workspace_id: str) -> None:
        self.nbytes -= sum(spec.nbytes for spec in self.by_id.pop(workspace_id).specs.values())

    def expire(self, spare: Workspace | None = None) -> None:
        for workspace_id, workspace in list(self.by_id.items()):
            if workspace.has_expired and workspace is not spare:
                self.remove(workspace_id)


def _growth(workspace: Workspace, specs: Mapping[str, Spec]) -> int:
    replaced = sum(workspace.specs[name].nbytes for name in specs if name in workspace.specs)
    return sum(spec.nbytes for spec in specs.values()) - replaced


def _record_change(workspace: Workspace, access: Access) -> None:
    workspace.version += 1
    workspace.last_request_id = access.request_id
