"""The one actor that front ends share: the pool's secret, its ledger, and its list of workers."""

import asyncio
import contextlib
import time
from collections.abc import Sequence

import ray
from ray.exceptions import RayError

from opserve.cluster import layout
from opserve.cluster.messages import Plan, Status
from opserve.cluster.warden import Warden
from opserve.pool.ledger import Ledger
from opserve.version import VERSION

SURVEY_SECONDS = 1
ADOPTION_SECONDS = 5
OVERDUE_SECONDS = 60  # after which calls no longer wait for a worker to start


class Keeper:
    """If it dies, Ray calls the constructor again with the same secret, and it finds the workers
    by name. Only the ledger is lost."""

    def __init__(self, secret: bytes, plan: Plan) -> None:
        self._secret = secret
        self._plan = plan
        self._ledger = Ledger()
        self._wardens: dict[str, Warden] = {}
        self._gpus = 0
        self._has_surveyed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def version(self) -> str:
        """Every release must keep this method, and the keeper's name, to recognise the others."""
        return VERSION

    async def join(self) -> tuple[bytes, Plan]:
        return self._secret, self._plan

    async def roster(self) -> list[Status]:
        """A life that is not listed has ended for good."""
        self._task = self._task or asyncio.create_task(self._survey_for_ever())
        await self._has_surveyed.wait()
        statuses = [warden.status for warden in self._wardens.values()]
        gpus_in_use = sum(s.state == "ready" and s.device != "cpu" for s in statuses)
        return [self._judged(w, gpus_in_use < self._gpus) for w in self._wardens.values()]

    async def claim(self, owner: str, workspace: str, limit: int) -> list[str] | None:
        return self._ledger.claim(owner, workspace, limit)

    async def release(self, owner: str, workspaces: Sequence[str]) -> None:
        self._ledger.release(owner, workspaces)

    def _judged(self, warden: Warden, has_free_gpu: bool) -> Status:
        status = warden.status
        is_overdue = time.monotonic() - warden.down_since > OVERDUE_SECONDS
        has_no_place = status.device != "cpu" and not has_free_gpu
        if status.state == "starting" and (is_overdue or has_no_place):
            return status._replace(state="failed")
        return status

    async def _survey_for_ever(self) -> None:
        existing = await asyncio.to_thread(ray.util.list_named_actors)
        most_gpus = sum(str(name).startswith("cuda-") for name in existing)
        while True:
            with contextlib.suppress(RayError):
                nodes = await asyncio.to_thread(ray.nodes)
                # A GPU's worker outlasts its node, and Ray gives it the next GPU that is free.
                self._gpus = sum(layout.count(nodes, "GPU").values())
                most_gpus = max(most_gpus, self._gpus)
                await self._fill(layout.posts(self._plan, layout.count(nodes, "CPU"), most_gpus))
            if not self._has_surveyed.is_set():
                await self._adopt([w for name, w in self._wardens.items() if name in existing])
                self._has_surveyed.set()
            await asyncio.sleep(SURVEY_SECONDS)

    async def _fill(self, posts: dict[str, layout.Post]) -> None:
        for name, post in posts.items():
            if name not in self._wardens:
                self._wardens[name] = Warden(name, post)
            self._wardens[name].post = post  # its share of the cores grows as nodes join
        for name in self._wardens.keys() - posts.keys():
            await self._wardens.pop(name).retire()

    async def _adopt(self, wardens: Sequence[Warden]) -> None:
        """Hear from the last keeper's workers first, or their workspaces would be called lost."""
        deadline = time.monotonic() + ADOPTION_SECONDS
        while any(w.status.state == "starting" for w in wardens) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
