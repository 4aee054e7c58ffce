"""The jobs that manage workspaces. Their work in the state folder runs on other threads."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from typing import TypeVar

import numpy as np

from opserve.problems import ProblemError, invalid
from opserve.protocol import jobs
from opserve.protocol.refusals import has_checkpoint, version_conflict
from opserve.state.saved_workspaces import (
    DamagedWorkspaceError,
    MovedError,
    NoRoomError,
    Purpose,
    SavedWorkspaces,
    WorkspaceContents,
    disk_problem,
)
from opserve.state.workspace_records import WorkspaceRecord
from opserve.worker.fibers import Fiber, Steps, in_thread, wait_for
from opserve.worker.workspaces import Workspace, Workspaces
from opserve_kernels.backends.base import Backend
from opserve_kernels.dtypes import NUMPY_DTYPES, HostArray
from opserve_kernels.errors import quote

T = TypeVar("T")

_SUCCEEDED = "workspace: its worker was given up for dead, and another has restored it"


class WorkspaceJobs:
    def __init__(
        self, workspaces: Workspaces, backend: Backend, state_dir: str | None, incarnation: str
    ) -> None:
        self._workspaces = workspaces
        self._backend = backend
        self._saved = SavedWorkspaces(state_dir) if state_dir else None
        self._incarnation = incarnation

    def expire(self) -> None:
        self._workspaces.expire(self._record_expiry)

    def _record_expiry(self, workspace_id: str) -> Future[None]:
        if self._saved:
            return in_thread(functools.partial(self._saved.expire, workspace_id, self._incarnation))
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def do(self, fiber: Fiber) -> Steps[jobs.Answer]:
        match job := fiber.job:
            case jobs.Create(identity):
                return (yield from self._create(fiber, identity))
            case jobs.Describe(visit):
                workspace = yield from self._workspaces.enter(visit, is_change=False)
                self._workspaces.leave(workspace, is_change=False)
                return jobs.Answer(workspace=workspace.state(visit.layout))
            case jobs.Load():
                return (yield from self._load(fiber, job))
            case jobs.Park(visit):
                return (yield from self._park(fiber, visit))
            case jobs.Delete() | jobs.Checkpoint() | jobs.Give() | jobs.RollBack():
                workspace = yield from self._workspaces.enter(job.visit, is_change=True)
                try:
                    with self._leaving(workspace):
                        yield from self._change(fiber, workspace)
                except NoRoomError as error:
                    state = workspace.state(job.visit.layout)
                    return jobs.Answer(workspace=state, is_stale=True, found=error.nbytes)
                return jobs.Answer(workspace=workspace.state(job.visit.layout))
            case jobs.Shutdown():
                return (yield from self._save_all(fiber))
        return self._look_up(job)

    def _look_up(self, job: jobs.Job) -> jobs.Answer:
        workspaces = self._workspaces
        match job:
            case jobs.Touch(ids):
                workspaces.touch(ids)
            case jobs.Reserve(workspace_id, growth) if workspace := workspaces.find(workspace_id):
                workspace.reserved = growth and workspace.nbytes + growth
            case jobs.Tally(owner):
                own = [w for w in workspaces.by_id.values() if w.identity.owner == owner]
                return jobs.Answer(found=sum(max(w.counted_bytes, w.reserved) for w in own))
            case jobs.ListWorkspaces(owner):
                own = [w for w in workspaces.living() if owner in (None, w.identity.owner)]
                return jobs.Answer(found=[workspace.listed() for workspace in own])
            case jobs.CollectIdle():
                return jobs.Answer(found=workspaces.collect_idle())
        return jobs.Answer()

    @contextlib.contextmanager
    def _leaving(self, workspace: Workspace) -> Iterator[None]:
        try:
            yield
        finally:
            self._workspaces.leave(workspace, is_change=True)

    def _on_disk(self, fiber: Fiber, work: Callable[[], T]) -> Steps[T]:
        fiber.can_stop = False
        try:
            return (yield from wait_for(in_thread(work)))
        except OSError as error:
            raise disk_problem(error) from None

    def _commit(
        self, fiber: Fiber, work: Callable[[], object], apply: Callable[[], object]
    ) -> Steps[None]:
        """Make a change on disk, and then here, even if the disk has not confirmed it."""
        try:
            yield from self._on_disk(fiber, work)
        except MovedError:
            raise ProblemError("workspace_lost", _SUCCEEDED) from None
        except ProblemError as problem:
            if problem.code == "not_durable":
                apply()
            raise
        apply()

    def _record(self, workspace: Workspace) -> WorkspaceRecord:
        return WorkspaceRecord.of(workspace.identity, self._backend.device, self._incarnation)

    def _create(self, fiber: Fiber, identity: jobs.Identity) -> Steps[jobs.Answer]:
        workspace = self._workspaces.by_id[identity.id] = Workspace(identity)
        self._workspaces.hold(workspace, is_change=True)
        with self._leaving(workspace):
            yield from self._register(fiber, workspace)
        return jobs.Answer(workspace=workspace.state())

    def _register(self, fiber: Fiber, workspace: Workspace) -> Steps[None]:
        """Write a new workspace's record, ignoring a full disk.

        The record only tells a lost workspace from a deleted one, so the workspace works without
        it.
        """
        if saved := self._saved:
            with contextlib.suppress(ProblemError):
                yield from self._on_disk(fiber, lambda: saved.register(self._record(workspace)))

    def _change(self, fiber: Fiber, workspace: Workspace) -> Steps[None]:
        job = fiber.job
        if isinstance(job, jobs.RollBack):
            yield from self._roll_back(fiber, workspace)
        elif isinstance(job, jobs.Checkpoint):
            yield from self._save(fiber, workspace, "checkpoint", job.room)
        elif isinstance(job, jobs.Give):
            yield from self._give(fiber, workspace, job.identity)
        elif job.tensor is None:
            yield from self._delete(fiber, workspace)
        elif job.tensor in workspace.specs:
            workspace.remove_tensor(job.tensor, job.visit.request_id)
        else:
            raise ProblemError("not_found", f"the workspace has no tensor {quote(job.tensor)}")

    def _delete(self, fiber: Fiber, workspace: Workspace) -> Steps[None]:
        if fiber.job.unless_checkpoint and workspace.checkpoint_version is not None:
            raise has_checkpoint(workspace.checkpoint_version)
        drop = functools.partial(self._workspaces.by_id.pop, workspace_id := workspace.identity.id)
        if saved := self._saved:
            yield from self._commit(
                fiber, lambda: saved.remove(workspace_id, self._incarnation), drop
            )
        else:
            drop()

    def _give(self, fiber: Fiber, workspace: Workspace, identity: jobs.Identity) -> Steps[None]:
        def apply() -> None:
            workspace.identity = identity

        if saved := self._saved:
            record = self._record(workspace)
            yield from self._commit(
                fiber, lambda: saved.give(saved.register(record), identity), apply
            )
        else:
            apply()

    def _park(self, fiber: Fiber, visit: jobs.Visit) -> Steps[jobs.Answer]:
        """Trying does not count as using the workspace, so one that stays is soon tried again."""
        last_used = found.last_used if (found := self._workspaces.find(visit.workspace)) else 0
        workspace = yield from self._workspaces.enter(visit, is_change=True)
        try:
            with self._leaving(workspace):
                yield from self._save(fiber, workspace, "park", fiber.job.room)
        except NoRoomError as error:
            return jobs.Answer(is_stale=True, found=error.nbytes)
        except ProblemError as problem:
            if problem.code != "not_durable":  # a power cut would have emptied memory too
                raise
        finally:
            workspace.last_used = last_used
        return jobs.Answer()

    def _save(
        self, fiber: Fiber, workspace: Workspace, purpose: Purpose, room: float
    ) -> Steps[None]:
        saved, record = self._saved, self._record(workspace)
        assert saved is not None

        def read(name: str) -> HostArray:
            if fiber.is_unwanted and purpose != "stop":
                raise CancelledError
            array: HostArray = workspace.arrays[name]
            if self._backend.device == "cpu":
                return array
            spec = workspace.specs[name]
            self._backend.download(array, copy := np.empty(spec.size, NUMPY_DTYPES[spec.dtype]))
            return copy

        def apply() -> None:
            if purpose == "park":
                del self._workspaces.by_id[record.id]
            else:
                workspace.checkpoint_version = workspace.version
                workspace.checkpoint_bytes = workspace.nbytes

        contents = WorkspaceContents(
            workspace.version, workspace.last_request_id, workspace.specs, read
        )
        try:
            yield from self._commit(
                fiber, lambda: saved.save(record, contents, purpose, room), apply
            )
        except CancelledError:
            raise ProblemError("deadline_exceeded", "timeout: the call ran out of time") from None

    def _load(self, fiber: Fiber, job: jobs.Load) -> Steps[jobs.Answer]:
        if loaded := self._workspaces.find(job.identity.id):  # for another front end
            if loaded.change:
                yield loaded.change
            return jobs.Answer(is_stale=True)
        workspace = Workspace(job.identity, is_loading=True)
        self._workspaces.by_id[job.identity.id] = workspace
        self._workspaces.hold(workspace, is_change=True)
        with self._leaving(workspace):
            try:
                yield from self._read(
                    fiber, workspace, WorkspaceRecord.model_validate_json(job.record)
                )
                workspace.is_loading = False
            except MovedError:
                return jobs.Answer(is_stale=True)
            finally:
                if workspace.is_loading:
                    del self._workspaces.by_id[job.identity.id]
        return jobs.Answer(workspace=workspace.state())

    def _roll_back(self, fiber: Fiber, workspace: Workspace) -> Steps[None]:
        """Roll a live workspace back to its checkpoint, if the caller has named its version.

        Two callers may both ask for a restore, and the second must not silently undo the first
        one's work.
        """
        if workspace.checkpoint_version is None:
            raise invalid("workspace: expected one with a checkpoint to restore, got one with none")
        if workspace.version == workspace.checkpoint_version:
            return
        if fiber.job.visit.if_version is None:
            raise version_conflict(
                workspace.version,
                workspace.last_request_id,
                f"the workspace is not lost, and is at version {workspace.version}; to go back to "
                f"version {workspace.checkpoint_version}, give if_version={workspace.version}",
            )
        try:
            yield from self._read(fiber, workspace, None)
        except (MovedError, ProblemError) as error:
            if isinstance(error, ProblemError) and error.code != "workspace_lost":
                raise
            workspace.checkpoint_version, workspace.checkpoint_bytes = None, 0
            yield from self._register(fiber, workspace)
            raise invalid("workspace: its checkpoint is damaged, so it stays as it is") from None

    def _read(
        self, fiber: Fiber, workspace: Workspace, expected: WorkspaceRecord | None
    ) -> Steps[None]:
        """Read the newest snapshot of a record, by default the one that this worker is home to."""
        saved, own = self._saved, self._record(workspace)
        assert saved is not None
        try:
            record = expected or (yield from self._on_disk(fiber, lambda: saved.read(own.id)))
            if record is None or (expected is None and record.home != own.home):
                raise MovedError
            snapshot, specs, mapped = yield from self._on_disk(fiber, lambda: saved.open(record))
        except DamagedWorkspaceError as error:
            raise ProblemError("workspace_lost", str(error), {"damaged": error.cause}) from None
        self._workspaces.claim_bytes(workspace, snapshot.bytes, fiber.job.visit.teams)

        def take_over() -> dict[str, HostArray]:
            arrays = {name: self._backend.upload(array) for name, array in mapped.items()}
            saved.take_over(record, own)
            return arrays

        workspace.replace_all(specs, (yield from self._on_disk(fiber, take_over)))
        workspace.version, workspace.last_request_id = snapshot.version, snapshot.last_request_id
        if checkpoint := record.checkpoint:
            workspace.checkpoint_version = checkpoint.version
            workspace.checkpoint_bytes = checkpoint.bytes

    def _save_all(self, fiber: Fiber) -> Steps[jobs.Answer]:
        """Save every workspace, while no other job may begin. The answer lists any failures."""
        fiber.can_stop, failures = False, []
        workspaces = self._workspaces
        for held in workspaces.by_id.values():
            held.users += 1  # so that none expires now
        for workspace_id in list(workspaces.by_id) if self._saved else ():
            while (workspace := workspaces.find(workspace_id)) and workspace.change:
                yield workspace.change
            try:
                if workspace:
                    workspaces.hold(workspace, is_change=True)
                    with self._leaving(workspace):
                        yield from self._save(fiber, workspace, "stop", math.inf)
            except ProblemError as problem:
                failures.append(f"{workspace_id}: {problem.detail}")
        return jobs.Answer(found=failures)
