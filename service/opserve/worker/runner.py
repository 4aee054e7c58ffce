"""Does jobs on one device. The same code serves a local process and a Ray actor."""

import math
import os
import threading
import time
import traceback
from collections.abc import Mapping

import numpy as np

from opserve.problems import ProblemError
from opserve.worker import jobs
from opserve.worker.executables import Executables
from opserve.worker.workspaces import Workspace, Workspaces
from opserve_kernels.backends import open_backend, open_cpu_backend
from opserve_kernels.dtypes import HostArray
from opserve_kernels.errors import DeviceLostError, NotANumberError, OpError, StoppedError, quote
from opserve_kernels.execute import execute
from opserve_kernels.ops.registry import Registry
from opserve_kernels.selftest import check_backend

# A worker that has been idle for this long frees the arena that it kept for its next job.
TRIM_SECONDS = 5
# A worker that is never idle looks this often for versions of stored ops that have gone.
DROP_SECONDS = 1


class Runner:
    def __init__(self, config: jobs.WorkerConfig, ops: Registry) -> None:
        """Raises BackendError unless the device gives right answers."""
        note = None
        if config.gpu is not None:
            self.backend = open_backend("cuda", gpu=config.gpu)
        elif config.cpu_backend is not None:
            self.backend = open_backend(config.cpu_backend, threads=config.threads)
        else:
            self.backend, note = open_cpu_backend(config.threads)
        check_backend(self.backend, ops)
        backend = self.backend
        self.hello = jobs.Hello(
            os.getpid(), backend.name, backend.description, note, backend.runs_tiles
        )
        self._executables = Executables(backend, ops)
        self._idle_since: float | None = None
        self._drop_at = 0.0
        self._workspaces = Workspaces(config.max_workspace_bytes or self.backend.memory_bytes // 2)
        self._busy = threading.Lock()

    def usage(self) -> jobs.Usage:
        """Also frees what is no longer used. Another thread calls this, every second or so."""
        workspaces, is_compiling = self._workspaces, self._executables.is_compiling
        if self._busy.acquire(blocking=False):
            try:
                workspaces.expire()
                self._drop_removed_ops()
                self._trim_if_idle()
            finally:
                self._busy.release()
        used = self.backend.used_bytes()
        return jobs.Usage(used, workspaces.nbytes, len(workspaces.by_id), is_compiling)

    def _drop_removed_ops(self) -> None:
        self._drop_at = time.monotonic() + DROP_SECONDS
        if removed := self._executables.stored.find_removed():
            self._executables.drop(removed)

    def _trim_if_idle(self) -> None:
        if self._idle_since is None:
            self._idle_since = time.monotonic()
        elif time.monotonic() - self._idle_since > TRIM_SECONDS:
            self.backend.trim()
            self._idle_since = math.inf  # until there has been another job

    def answer(
        self,
        job: jobs.Job,
        inputs: Mapping[str, HostArray],
        outputs: Mapping[str, HostArray],
        stop: HostArray,
    ) -> jobs.Answer:
        """Raises only DeviceLostError, after which the process must end."""
        try:
            with self._busy:
                if stop[0]:
                    raise StoppedError
                self._idle_since = None
                if isinstance(job, jobs.Run):
                    return self._run(job, inputs, outputs, stop)
                return self._manage(job)
        except DeviceLostError:
            raise
        except ProblemError as error:
            return jobs.Answer((error.code, error.detail, error.members))
        except NotANumberError as error:
            return jobs.Answer(("not_a_number", str(error), {}))
        except OpError as error:
            return jobs.Answer(("invalid_request", str(error), {}))
        except StoppedError:
            return jobs.Answer(("deadline_exceeded", "timeout: the call ran out of time", {}))
        except MemoryError:
            detail = f"{self.backend.device} has too little free memory for this call"
            return jobs.Answer(("out_of_memory", detail, {}))
        except Exception:
            return jobs.Answer(("internal", traceback.format_exc(), {}))

    def _run(
        self,
        job: jobs.Run,
        inputs: Mapping[str, HostArray],
        outputs: Mapping[str, HostArray],
        stop: HostArray,
    ) -> jobs.Answer:
        started = time.perf_counter()
        structure, pickled_attrs, refs, keep, access, keep_if = job
        if time.monotonic() > self._drop_at:
            self._drop_removed_ops()
        if access is None:
            compiled = self._executables.get(structure, pickled_attrs)
            inputs = {**inputs, **compiled.weights} if compiled.weights else inputs
            times = compiled.stopwatch()
            execute(compiled.executable, compiled.attrs, inputs, outputs, stop=stop, seconds=times)
            seconds = time.perf_counter() - started
            return jobs.Answer(seconds=seconds, profile=compiled.profile(times))

        workspace = self._workspaces.open(access)
        if workspace.layout != access.layout:
            return jobs.Answer(workspace=workspace.state(), is_stale=True)
        if keep_if is not None:
            outputs = {keep_if: np.zeros(1, np.bool_), **outputs}
        resident = {value: workspace.arrays[name] for value, name in refs.items()}
        try:
            compiled = self._executables.get(structure, pickled_attrs)
            results = compiled.executable.program.results
            specs = {name: results[value].spec for name, value in keep.items()}
            self._workspaces.check_room(workspace, specs)
            # A workspace copies a weight that is mapped, or it would keep the whole file in use.
            resident |= {} if self.backend.device == "cpu" else compiled.weights
            times = compiled.stopwatch()
            kept = execute(
                compiled.executable,
                compiled.attrs,
                {**inputs, **compiled.weights, **resident},
                outputs,
                resident=resident,
                keep=set(keep.values()),
                stop=stop,
                seconds=times,
            )
        finally:
            workspace.last_used = time.monotonic()
        is_kept = None if keep_if is None else bool(outputs[keep_if][0])
        if keep and is_kept is not False:
            arrays = {name: kept[value] for name, value in keep.items()}
            self._workspaces.store(workspace, specs, arrays, access)
        state = workspace.state(access.layout)
        seconds, profile = time.perf_counter() - started, compiled.profile(times)
        return jobs.Answer(workspace=state, seconds=seconds, kept=is_kept, profile=profile)

    def _manage(self, job: jobs.Chore) -> jobs.Answer:
        workspaces = self._workspaces
        if isinstance(job, jobs.Create):
            workspace = workspaces.by_id[job.workspace] = Workspace(job.ttl)
            return jobs.Answer(workspace=workspace.state())
        if isinstance(job, jobs.FindMissing):
            workspaces.expire()
            return jobs.Answer(missing=tuple(set(job.workspaces) - workspaces.by_id.keys()))
        workspace = workspaces.open(job.access)
        if isinstance(job, jobs.Delete):
            if job.tensor is None:
                workspaces.remove(job.access.workspace)
                return jobs.Answer()
            if job.tensor not in workspace.specs:
                raise ProblemError("not_found", f"the workspace has no tensor {quote(job.tensor)}")
            workspaces.remove_tensor(workspace, job.tensor, job.access)
        return jobs.Answer(workspace=workspace.state(job.access.layout))
