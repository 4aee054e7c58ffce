"""The keeper's supervisor of one worker. Ray restarts a dead actor, but never notices a hang."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable
from typing import Any, TypeVar

import ray
from ray.exceptions import ActorDiedError, ActorUnavailableError, RayError

from opserve.cluster.actor import Worker
from opserve.cluster.connection import ACTOR_OPTIONS
from opserve.cluster.messages import POOL_VERSION, Heartbeat, Status
from opserve.cluster.placement import WorkerSpec
from opserve.pool.health import SILENT_TICKS, STARTING_TICKS, STUCK, Backoff
from opserve.protocol.link import HEARTBEAT_SECONDS

T = TypeVar("T")

CHECK_SECONDS = 1  # each heartbeat takes milliseconds, of the keeper and of the worker
_THREADS: dict[str, Any] = {"max_concurrency": 1 << 16, "concurrency_groups": {"control": 1}}
_WORKER: Any = ray.remote(**_THREADS)(Worker)


async def _wait_ticks(ticks: int, reply: Awaitable[T]) -> T:
    future = asyncio.ensure_future(reply)
    try:
        for _ in range(ticks):
            await asyncio.wait([future], timeout=HEARTBEAT_SECONDS)
            if future.done():
                return future.result()
        raise TimeoutError
    finally:
        future.cancel()


class Supervisor:
    def __init__(self, worker_id: str, spec: WorkerSpec) -> None:
        self.status = Status(worker_id, spec.device)
        self.down_since = time.monotonic()
        self.spec = spec
        self._actor: Any = None
        self._incarnation: str | None = None
        self._backoff = Backoff()
        self._was_useful = False
        self._task = asyncio.create_task(self._supervise())

    async def retire(self) -> None:
        self._task.cancel()
        if self._actor is not None:
            await asyncio.to_thread(ray.kill, self._actor)

    async def _supervise(self) -> None:
        while True:
            self._was_useful, is_silent = False, False
            try:
                reason = await self._run_until_it_ends()
            except TimeoutError:
                reason, is_silent = "it stopped answering", True
            except ActorUnavailableError:
                reason = "its process or its node died"
            except Exception as error:
                reason = str(error).strip().rpartition("\n")[2]
                if isinstance(error, ActorDiedError):
                    self._actor = None  # to be looked up, or made again if Ray has given up
            delay = self._backoff.after_death(was_useful=self._was_useful)
            status = self.status
            has_failed = status.hello is None or self._backoff.is_crash_looping
            self.down_since = time.monotonic()
            self.status = status._replace(
                state="failed" if has_failed else "starting", heartbeat=None, reason=reason
            )
            if is_silent:
                with contextlib.suppress(RayError, ValueError):
                    await asyncio.to_thread(ray.kill, self._actor, no_restart=False)
            await asyncio.sleep(delay)
            self.status = self.status._replace(restarts=status.restarts + 1)

    async def _run_until_it_ends(self) -> str:
        """Start the worker, watch its heartbeats until it dies or hangs, and return the reason."""
        if self._actor is None:
            options = {**ACTOR_OPTIONS, **self.spec.options, "name": self.status.id}
            self._actor = await asyncio.to_thread(_WORKER.options(**options).remote)
        self._incarnation = await self._next_incarnation()
        greeting = self._actor.greet.remote(self.spec.config.plugins)
        started = await _wait_ticks(STARTING_TICKS, greeting) or await _wait_ticks(
            STARTING_TICKS, self._actor.start.remote(POOL_VERSION, self.spec.config)
        )
        if isinstance(started, str):
            return started
        hello, node = started
        self._backoff.ready_since = time.monotonic()
        while True:
            heartbeat = await _wait_ticks(SILENT_TICKS, self._take_heartbeat())
            if heartbeat.incarnation != self._incarnation:
                return "its process died"
            if heartbeat.usage.is_stuck:
                return STUCK
            self._was_useful = heartbeat.has_worked
            self.status = self.status._replace(
                state="ready", hello=hello, node=node, heartbeat=heartbeat
            )
            await asyncio.sleep(CHECK_SECONDS)

    async def _take_heartbeat(self) -> Heartbeat:
        """Try twice, since giving up on a worker loses its workspaces."""
        try:
            heartbeat: Heartbeat = await self._actor.heartbeat.remote()
        except ActorUnavailableError:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            heartbeat = await self._actor.heartbeat.remote()
        return heartbeat

    async def _next_incarnation(self) -> str:
        """Wait for the worker to restart. Callers have been told that the old incarnation is
        lost, so if that one still answers, it is made to exit."""
        while True:
            with contextlib.suppress(ActorUnavailableError):
                heartbeat: Heartbeat = await _wait_ticks(
                    STARTING_TICKS, self._actor.heartbeat.remote()
                )
                if heartbeat.incarnation != self._incarnation:
                    return heartbeat.incarnation
                self._actor.end.remote(heartbeat.incarnation)
            await asyncio.sleep(0.1)
