"""The keeper is the one actor that coordinates a pool. It supervises the workers, and holds the
secret that signs workspace ids, and the ledger that counts each team's workspaces."""

import asyncio
import contextlib
import time
from collections.abc import Sequence

import ray
from ray.exceptions import RayError

from opserve.cluster import placement
from opserve.cluster.messages import POOL_VERSION, PoolSettings, Status
from opserve.cluster.supervisor import Supervisor
from opserve.pool.ledger import WorkspaceLedger

NODE_POLL_SECONDS = 1
ADOPTION_SECONDS = 5
OVERDUE_SECONDS = 60  # after which calls no longer wait for a worker to start


class Keeper:
    """If it dies, Ray calls the constructor again with the same secret, and it finds the workers
    by name. Only the ledger is lost, and the front ends fill that again."""

    def __init__(self, secret: bytes, settings: PoolSettings) -> None:
        self._secret = secret
        self._settings = settings
        is_restart = ray.get_runtime_context().was_current_actor_reconstructed
        self._ledger = WorkspaceLedger(has_forgotten=is_restart)
        self._supervisors: dict[str, Supervisor] = {}
        self._gpus = 0
        self._knows_the_nodes = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def version(self) -> str:
        """Every release must keep this method, and the keeper's name, to recognise the others."""
        return POOL_VERSION

    async def join(self) -> tuple[bytes, PoolSettings]:
        return self._secret, self._settings

    async def roster(self) -> list[Status]:
        """Each worker's status. An incarnation that is not listed has ended, and cannot return."""
        self._task = self._task or asyncio.create_task(self._follow_the_nodes())
        await self._knows_the_nodes.wait()
        statuses = [supervisor.status for supervisor in self._supervisors.values()]
        gpus_in_use = sum(s.state == "ready" and s.device != "cpu" for s in statuses)
        return [self._status_of(w, gpus_in_use < self._gpus) for w in self._supervisors.values()]

    async def claim(self, owner: str, workspace: str, limit: int) -> list[str] | None:
        return self._ledger.claim(owner, workspace, limit)

    async def release(self, owner: str, workspaces: Sequence[str]) -> None:
        self._ledger.release(owner, workspaces)

    def _status_of(self, supervisor: Supervisor, has_free_gpu: bool) -> Status:
        status = supervisor.status
        is_overdue = time.monotonic() - supervisor.down_since > OVERDUE_SECONDS
        has_no_place = status.device != "cpu" and not has_free_gpu
        if status.state == "starting" and (is_overdue or has_no_place):
            return status._replace(state="failed")
        return status

    async def _follow_the_nodes(self) -> None:
        existing = await asyncio.to_thread(ray.util.list_named_actors)
        most_gpus = sum(str(name).startswith("cuda-") for name in existing)
        while True:
            with contextlib.suppress(RayError):
                nodes = await asyncio.to_thread(ray.nodes)
                # A GPU's worker outlasts its node, and Ray gives it the next GPU that is free.
                self._gpus = sum(placement.count(nodes, "GPU").values())
                most_gpus = max(most_gpus, self._gpus)
                await self._reconcile(
                    placement.wanted_workers(
                        self._settings, placement.count(nodes, "CPU"), most_gpus
                    )
                )
            if not self._knows_the_nodes.is_set():
                await self._adopt([w for name, w in self._supervisors.items() if name in existing])
                self._knows_the_nodes.set()
            await asyncio.sleep(NODE_POLL_SECONDS)

    async def _reconcile(self, specs: dict[str, placement.WorkerSpec]) -> None:
        for name, spec in specs.items():
            if name not in self._supervisors:
                self._supervisors[name] = Supervisor(name, spec)
            self._supervisors[name].spec = spec  # its share of the cores grows as nodes join
        for name in self._supervisors.keys() - specs.keys():
            await self._supervisors.pop(name).retire()

    async def _adopt(self, supervisors: Sequence[Supervisor]) -> None:
        """After a restart of the keeper, wait for the existing workers to report. Otherwise their
        workspaces would seem lost."""
        deadline = time.monotonic() + ADOPTION_SECONDS
        while (
            any(w.status.state == "starting" for w in supervisors) and time.monotonic() < deadline
        ):
            await asyncio.sleep(0.05)
