"""The jobs that manage workspaces. Their work in the state folder runs on other threads."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

import numpy as np

from opserve.problems import ProblemError, invalid
from opserve.worker import jobs
from opserve.worker.tasks import Steps, Task, in_thread, wait_for
from opserve.worker.workspaces import Workspace, Workspaces, version_conflict
from opserve.workspaces.saved import (
    DamagedError,
    MovedError,
    Record,
    SavedWorkspaces,
    disk_problem,
)
from opserve_kernels.backends.base import Backend
from opserve_kernels.dtypes import NUMPY_DTYPES, HostArray
from opserve_kernels.errors import quote

T = TypeVar("T")


class WorkspaceJobs:
    def __init__(
        self, workspaces: Workspaces, backend: Backend, state_dir: str | None, incarnation: str
    ) -> None:
        self._workspaces = workspaces
        self._backend = backend
        self._saved = SavedWorkspaces(state_dir) if state_dir else None
        self._incarnation = incarnation
        self._removals: set[Future[Any]] = set()  # of expired workspaces' files

    def expire(self) -> None:
        for workspace_id in self._workspaces.remove_expired():
            if self._saved:
                remove = functools.partial(self._saved.remove, workspace_id, self._incarnation)
                self._removals.add(removal := in_thread(remove))
                removal.add_done_callback(self._removals.discard)

    def do(self, task: Task) -> Steps[jobs.Answer]:
        match job := task.job:
            case jobs.Create(identity):
                return (yield from self._create(task, identity))
            case jobs.Describe(access):
                workspace = yield from self._workspaces.enter(access, is_change=False)
                self._workspaces.leave(workspace, is_change=False)
                return jobs.Answer(workspace=workspace.state(access.layout))
            case jobs.Load():
                return (yield from self._load(task, job))
            case jobs.Delete() | jobs.Checkpoint() | jobs.RollBack():
                workspace = yield from self._workspaces.enter(job.access, is_change=True)
                with self._leaving(workspace):
                    yield from self._change(task, workspace)
                return jobs.Answer(workspace=workspace.state(job.access.layout))
            case jobs.Shutdown():
                return (yield from self._save_all(task))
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
            case jobs.Survey(owner):
                own = [w for w in workspaces.living() if owner in (None, w.identity.owner)]
                listed = [jobs.Listed(w.identity, w.nbytes, w.state(w.layout)) for w in own]
                return jobs.Answer(found=listed)
        return jobs.Answer()

    @contextlib.contextmanager
    def _leaving(self, workspace: Workspace) -> Iterator[None]:
        try:
            yield
        finally:
            self._workspaces.leave(workspace, is_change=True)

    def _on_disk(self, task: Task, work: Callable[[], T]) -> Steps[T]:
        task.can_stop = False
        try:
            return (yield from wait_for(in_thread(work)))
        except OSError as error:
            raise disk_problem(error) from None

    def _record(self, workspace: Workspace) -> Record:
        return Record.of(workspace.identity, self._backend.device, self._incarnation)

    def _create(self, task: Task, identity: jobs.Identity) -> Steps[jobs.Answer]:
        workspace = self._workspaces.by_id[identity.id] = Workspace(identity)
        self._workspaces.hold(workspace, is_change=True)
        with self._leaving(workspace):
            yield from self._register(task, workspace)
        return jobs.Answer(workspace=workspace.state())

    def _register(self, task: Task, workspace: Workspace) -> Steps[None]:
        """Write a new workspace's record, ignoring a full disk.

        The record only tells a lost workspace from a deleted one, so the workspace works without
        it.
        """
        if saved := self._saved:
            with contextlib.suppress(ProblemError):
                yield from self._on_disk(task, lambda: saved.register(self._record(workspace)))

    def _change(self, task: Task, workspace: Workspace) -> Steps[None]:
        job, saved, workspace_id = task.job, self._saved, workspace.identity.id
        if isinstance(job, jobs.RollBack):
            yield from self._roll_back(task, workspace)
        elif isinstance(job, jobs.Checkpoint):
            yield from self._save(task, workspace, is_clean=False)
        elif job.tensor is None:
            if saved:
                yield from self._on_disk(
                    task, lambda: saved.remove(workspace_id, self._incarnation)
                )
            del self._workspaces.by_id[workspace_id]
        elif job.tensor in workspace.specs:
            workspace.remove_tensor(job.tensor, job.access.request_id)
        else:
            raise ProblemError("not_found", f"the workspace has no tensor {quote(job.tensor)}")

    def _save(self, task: Task, workspace: Workspace, *, is_clean: bool) -> Steps[None]:
        saved, record = self._saved, self._record(workspace)
        assert saved is not None

        def read(name: str) -> HostArray:
            if task.is_unwanted and not is_clean:
                raise CancelledError
            array: HostArray = workspace.arrays[name]
            if self._backend.device == "cpu":
                return array
            spec = workspace.specs[name]
            self._backend.download(array, copy := np.empty(spec.size, NUMPY_DTYPES[spec.dtype]))
            return copy

        def save() -> None:
            version, request = workspace.version, workspace.last_request_id
            saved.save(record, version, request, workspace.specs, read, is_clean=is_clean)

        try:
            yield from self._on_disk(task, save)
        except CancelledError:
            raise ProblemError("deadline_exceeded", "timeout: the call ran out of time") from None
        except MovedError:
            detail = "workspace: its worker was given up for dead, and another has restored it"
            raise ProblemError("workspace_lost", detail) from None
        workspace.checkpoint_version = workspace.version
        workspace.checkpoint_bytes = workspace.nbytes

    def _load(self, task: Task, job: jobs.Load) -> Steps[jobs.Answer]:
        if loaded := self._workspaces.find(job.identity.id):  # for another front end
            if loaded.change:
                yield loaded.change
            return jobs.Answer(is_stale=True)
        workspace = Workspace(job.identity, is_loading=True)
        self._workspaces.by_id[job.identity.id] = workspace
        self._workspaces.hold(workspace, is_change=True)
        with self._leaving(workspace):
            try:
                yield from self._read_checkpoint(task, workspace, job.home)
                workspace.is_loading = False
            except MovedError:
                return jobs.Answer(is_stale=True)
            finally:
                if workspace.is_loading:
                    del self._workspaces.by_id[job.identity.id]
        return jobs.Answer(workspace=workspace.state())

    def _roll_back(self, task: Task, workspace: Workspace) -> Steps[None]:
        """Roll a live workspace back to its checkpoint, if the caller has named its version.

        Two callers may both ask for a restore, and the second must not silently undo the first
        one's work.
        """
        if workspace.checkpoint_version is None:
            raise invalid("workspace: expected one with a checkpoint to restore, got one with none")
        if workspace.version == workspace.checkpoint_version:
            return
        if task.job.access.if_version is None:
            raise version_conflict(
                workspace,
                f"the workspace is not lost, and is at version {workspace.version}; to go back to "
                f"version {workspace.checkpoint_version}, give if_version={workspace.version}",
            )
        try:
            yield from self._read_checkpoint(task, workspace, self._incarnation)
        except (MovedError, ProblemError) as error:
            if isinstance(error, ProblemError) and error.code != "workspace_lost":
                raise
            workspace.checkpoint_version, workspace.checkpoint_bytes = None, 0
            yield from self._register(task, workspace)
            raise invalid("workspace: its checkpoint is damaged, so it stays as it is") from None

    def _read_checkpoint(self, task: Task, workspace: Workspace, home: str) -> Steps[None]:
        saved, workspace_id = self._saved, workspace.identity.id
        assert saved is not None
        try:
            checkpoint, specs, mapped = yield from self._on_disk(
                task, lambda: saved.open(workspace_id, home)
            )
        except DamagedError as error:
            raise ProblemError("workspace_lost", str(error), {"damaged": error.cause}) from None
        self._workspaces.claim_bytes(workspace, checkpoint.bytes, task.job.access.teams)

        def take_over() -> dict[str, HostArray]:
            arrays = {name: self._backend.upload(array) for name, array in mapped.items()}
            saved.take_over(self._record(workspace), home, checkpoint)
            return arrays

        workspace.replace_all(specs, (yield from self._on_disk(task, take_over)))
        workspace.version = workspace.checkpoint_version = checkpoint.version
        workspace.checkpoint_bytes = checkpoint.bytes
        workspace.last_request_id = checkpoint.last_request_id

    def _save_all(self, task: Task) -> Steps[jobs.Answer]:
        """Save every workspace, while no other job may begin. The answer lists any failures."""
        task.can_stop, failures = False, []
        by_id = self._workspaces.by_id
        for workspace in by_id.values():
            workspace.users += 1  # so that none expires now
        for workspace in list(by_id.values()) if self._saved else ():
            while workspace.change:
                yield workspace.change
            try:
                if workspace.identity.id in by_id:
                    self._workspaces.hold(workspace, is_change=True)
                    with self._leaving(workspace):
                        yield from self._save(task, workspace, is_clean=True)
            except ProblemError as problem:
                failures.append(f"{workspace.identity.id}: {problem.detail}")
        yield from list(self._removals)
        return jobs.Answer(found=failures)
