"""The workspaces of one worker: their tensors, versions, expiry and shared quota."""

import math
import random
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

from opserve.problems import ProblemError
from opserve.protocol.jobs import Holdings, Identity, Listed, Visit, WorkspaceState
from opserve.protocol.refusals import check_version, unknown_workspace
from opserve.worker.fibers import Steps
from opserve_kernels.backends.base import Array
from opserve_kernels.dtypes import Spec

MAX_TENSORS = 16_384  # in one workspace; empty tensors would otherwise escape the quota
_RETRY_SECONDS = 300  # for an idle workspace that found no room on disk
_UNREPORTED = 4096  # expiries, for while no front end asks


def _new_layout() -> int:
    """A random layout number. After a restore, a counter could repeat one that is cached."""
    return random.getrandbits(62)


@dataclass(eq=False)
class Workspace:
    identity: Identity
    last_used: float = field(default_factory=time.monotonic)
    version: int = 0
    layout: int = field(default_factory=_new_layout)
    last_request_id: str | None = None
    checkpoint_version: int | None = None
    checkpoint_bytes: int = 0
    specs: dict[str, Spec] = field(default_factory=dict)
    arrays: dict[str, Array] = field(default_factory=dict)
    nbytes: int = 0
    claimed: int = 0  # the bytes that it will have if the change in progress succeeds
    reserved: int = 0  # the same, for a change that a front end is about to send
    users: int = 0  # jobs that have entered it
    change: Future[None] | None = None  # ends with the change in progress
    is_loading: bool = False  # it is still being read from disk, which may fail
    is_expiring: bool = False  # `change` records that on disk, which may fail
    collected_at: float = -math.inf  # when a front end last heard that it is idle

    @property
    def idle_seconds(self) -> float:
        return 0 if self.users else time.monotonic() - self.last_used

    @property
    def is_overdue(self) -> bool:
        return self.idle_seconds > self.identity.ttl

    @property
    def is_due_to_park(self) -> bool:
        is_new = time.monotonic() - self.collected_at > _RETRY_SECONDS
        return self.is_overdue and not self.identity.expires and is_new

    def listed(self) -> Listed:
        return Listed(self.identity, self.nbytes, self.state(self.layout), self.idle_seconds)

    @property
    def counted_bytes(self) -> int:
        return max(self.nbytes, self.claimed)

    def state(self, known_layout: int | None = None) -> WorkspaceState:
        tensors = None if known_layout == self.layout else dict(self.specs)
        versions = self.version, self.layout
        saved = self.checkpoint_version, self.checkpoint_bytes
        return WorkspaceState(self.identity.ttl, self.identity.expires, *versions, tensors, *saved)

    def unshared(self, refs: Mapping[str, str]) -> list[str]:
        """The inputs in `refs` that a change may overwrite: no other job is reading the workspace,
        and no other tensor or input has the same array."""
        if self.users > 1:
            return []
        names, inputs = Counter(map(id, self.arrays.values())), Counter(refs.values())
        return [v for v, name in refs.items() if inputs[name] == names[id(self.arrays[name])] == 1]

    def store(self, specs: Mapping[str, Spec], arrays: Mapping[str, Array], request: str) -> None:
        if any(self.specs.get(name) != spec for name, spec in specs.items()):
            self.nbytes += growth(self.specs, specs)
            self.specs.update(specs)
            self.layout = _new_layout()
        self.arrays.update(arrays)
        self.version, self.last_request_id = self.version + 1, request

    def remove_tensor(self, name: str, request: str) -> None:
        self.nbytes -= self.specs.pop(name).nbytes
        del self.arrays[name]
        self.layout, self.version, self.last_request_id = _new_layout(), self.version + 1, request

    def replace_all(self, specs: dict[str, Spec], arrays: dict[str, Array]) -> None:
        self.specs, self.arrays, self.layout = specs, arrays, _new_layout()
        self.nbytes = sum(spec.nbytes for spec in specs.values())


def growth(stored: Mapping[str, Spec], specs: Mapping[str, Spec]) -> int:
    replaced = sum(stored[name].nbytes for name in specs if name in stored)
    return sum(spec.nbytes for spec in specs.values()) - replaced


class Workspaces:
    def __init__(self, quota: int) -> None:
        self.quota = quota
        self.by_id: dict[str, Workspace] = {}
        self._expired: deque[Listed] = deque(maxlen=_UNREPORTED)

    def find(self, workspace_id: str) -> Workspace | None:
        workspace = self.by_id.get(workspace_id)
        if workspace and workspace.is_expiring and (change := workspace.change) and change.done():
            if change.exception() is None:
                self._expired.append(self.by_id.pop(workspace_id).listed())
                return None
            workspace.is_expiring, workspace.change = False, None
            workspace.last_used = time.monotonic()
        return workspace

    def touch(self, ids: Iterable[str]) -> None:
        for workspace in filter(None, map(self.find, ids)):
            workspace.last_used = time.monotonic()

    def expire(self, record_expiry: Callable[[str], Future[None]]) -> None:
        """A workspace goes only once that is recorded, so its checkpoint is always in reach."""
        for workspace_id, workspace in list(self.by_id.items()):
            if workspace.identity.expires and workspace.is_overdue and not workspace.change:
                workspace.is_expiring, workspace.change = True, record_expiry(workspace_id)
            self.find(workspace_id)

    def has_idle(self) -> bool:
        """Any thread may call this."""
        return bool(self._expired) or any(w.is_due_to_park for w in self.living())

    def collect_idle(self) -> list[Listed]:
        idle = [self._expired.popleft() for _ in range(len(self._expired))]
        for workspace in self.living():
            if workspace.is_due_to_park:
                workspace.collected_at = time.monotonic()
                idle.append(workspace.listed())
        return idle

    def living(self) -> list[Workspace]:
        """The workspaces that exist now. Any thread may call this."""
        return [w for w in list(self.by_id.values()) if not w.is_loading]

    def by_owner(self) -> dict[str, Holdings]:
        held: dict[str, Holdings] = {}
        for workspace in self.living():
            count, nbytes = held.get(workspace.identity.owner, Holdings())
            held[workspace.identity.owner] = Holdings(count + 1, nbytes + workspace.nbytes)
        return held

    def enter(self, visit: Visit, *, is_change: bool) -> Steps[Workspace]:
        """Begin using a workspace, after any change in progress. `leave` must follow."""
        while (workspace := self.find(visit.workspace)) and workspace.change:
            yield workspace.change
        if workspace is None or visit.owner not in (None, workspace.identity.owner):
            raise unknown_workspace()
        workspace.last_used = time.monotonic()
        check_version(visit, workspace.version, workspace.last_request_id)
        self.hold(workspace, is_change=is_change)
        return workspace

    def hold(self, workspace: Workspace, *, is_change: bool) -> None:
        workspace.users += 1
        if is_change:
            workspace.change = Future()

    def leave(self, workspace: Workspace, *, is_change: bool) -> None:
        workspace.users -= 1
        workspace.last_used = time.monotonic()
        if is_change and (change := workspace.change):
            workspace.change, workspace.claimed, workspace.reserved = None, 0, 0
            change.set_result(None)

    def claim_room(self, workspace: Workspace, specs: Mapping[str, Spec], teams: int) -> None:
        """Reserve quota for a change that stores these tensors, until its job leaves."""
        if len(workspace.specs) + sum(name not in workspace.specs for name in specs) > MAX_TENSORS:
            detail = f"workspace: expected at most {MAX_TENSORS} tensors, but it would hold more"
            raise ProblemError("out_of_memory", detail)
        self.claim_bytes(workspace, workspace.nbytes + growth(workspace.specs, specs), teams)

    def claim_bytes(self, workspace: Workspace, nbytes: int, teams: int) -> None:
        """Reserve bytes of the quota.

        Half of it is divided equally among the teams, and no team may take another's part. The
        other half goes to whoever asks first.
        """
        if nbytes <= workspace.nbytes:
            return
        held: Counter[str] = Counter()
        for other in self.by_id.values():
            held[other.identity.owner] += nbytes if other is workspace else other.counted_bytes
        if (needed := held.total()) > self.quota:
            raise ProblemError(
                "out_of_memory",
                f"workspace: expected this worker's workspaces to hold at most {self.quota} bytes "
                f"(--max-workspace-bytes), but they would hold {needed}",
            )
        own, part = held.pop(workspace.identity.owner), self.quota // 2 // teams
        of_others = sorted(held.values(), reverse=True)[: teams - 1]
        kept = part * (teams - 1) - sum(min(part, used) for used in of_others)
        if own > part and needed + kept > self.quota:
            raise ProblemError(
                "out_of_memory",
                f"workspace: expected this team's workspaces on this worker to hold at most "
                f"{max(part, self.quota - kept - held.total())} bytes, but they would hold {own}; "
                f"the rest of --max-workspace-bytes is in use, or kept for the other teams",
            )
        workspace.claimed = nbytes
