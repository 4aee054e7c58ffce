"""The front end's view of a worker on the cluster, and of the channel that leads to it."""

import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import count

from opserve.cluster import messages
from opserve.memory import SMALL_CALL
from opserve.pool.handle import WINDOW, WorkerHandle
from opserve.pool.process import Process
from opserve.pool.ticket import Ticket
from opserve.protocol.jobs import LEAST_COST, Usage
from opserve.protocol.link import PartsRead

logger = logging.getLogger(__name__)

_NUMBERS = count()
_SENDER = secrets.token_hex(8)  # this front end's name among those that share the pool
_LARGE_WINDOW = 4  # large jobs in flight; each takes room in Ray's object store


class RemoteWorker(WorkerHandle):
    """It is ready while the keeper says so and its channel is open."""

    def __init__(
        self,
        status: messages.Status,
        relay: Callable[[], Process],
        team_seconds: defaultdict[str, float],
    ) -> None:
        super().__init__(status.id, status.device, team_seconds)
        self.channel: int | None = None
        self.reason = status.reason if status.state == "ready" else ""
        self._relay = relay
        self._is_closing = False
        self._busy_seconds = 0.0  # with the jobs of other front ends
        self._last_used = 0.0

    @property
    def load(self) -> float:
        """The worker's estimated load.

        Other front ends' jobs have no estimates here, so each is assumed to need as long again as
        it has taken. A tiny term for recent use breaks ties in round-robin order.
        """
        recency = LEAST_COST / (2 + time.monotonic() - self._last_used)
        return super().load + self._busy_seconds + recency

    def window_for(self, ticket: Ticket) -> int:
        return _LARGE_WINDOW if ticket.lease and ticket.lease.charged > SMALL_CALL else WINDOW

    def transmit(self, ticket: Ticket) -> None:
        assert self.channel is not None
        self._last_used = time.monotonic()
        self._relay().write(messages.Route(self.channel))
        self._relay().send(ticket)

    def stop(self, ticket: Ticket) -> None:
        assert self.channel is not None
        self._relay().write(messages.StopJob(self.channel, ticket.number))

    def report(self, read: PartsRead) -> None:
        assert self.channel is not None
        self._relay().write(messages.ReportRead(self.channel, read))

    def update(self, status: messages.Status) -> None:
        heartbeat = status.heartbeat
        if status.reason and not heartbeat and (status.reason != self.reason or self.incarnation):
            logger.warning("worker %s is being replaced: %s", self.id, status.reason)
        self.hello, self.restarts, self.reason = status.hello, status.restarts, status.reason
        self.pid = status.hello.pid if status.hello and heartbeat else None
        self.usage = heartbeat.usage if heartbeat else Usage()
        # A heartbeat is passed on late, so what it says of this front end's own jobs is stale.
        busy = heartbeat.busy_seconds if heartbeat else {}
        self._busy_seconds = sum(seconds for sender, seconds in busy.items() if sender != _SENDER)
        if not heartbeat or heartbeat.incarnation != self.incarnation:
            self.close()
        if self.channel is None and heartbeat:
            self.channel, self.incarnation, self.node = (
                next(_NUMBERS),
                heartbeat.incarnation,
                status.node,
            )
            self._relay().write(
                messages.Open(self.channel, self.id, heartbeat.incarnation, _SENDER)
            )
        if self.state != "ready":
            self.state = "starting" if heartbeat else status.state

    def close(self) -> None:
        if self.channel is not None and not self._is_closing:
            self._relay().write(messages.Close(self.channel))
            self.state, self._is_closing = "starting", True
        self.incarnation = None

    def on_opened(self) -> None:
        if not self._is_closing:
            self.state = "ready"

    def on_closed(self) -> None:
        self.channel, self._is_closing = None, False
        if self.state == "ready":
            self.state = "starting"
