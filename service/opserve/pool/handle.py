"""The front end's view of one worker: its state, its queue, and the jobs that it has been sent."""

import time
from abc import ABC, abstractmethod
from collections import deque
from typing import Literal

from opserve.pool.ticket import FairQueue, Ticket
from opserve.worker.jobs import Answer, Hello, Usage

State = Literal["starting", "ready", "failed"]

# Small jobs are sent ahead, so that the worker never waits for its next. Large ones stay in the
# queue, where they can still be overtaken or dropped.
AHEAD_SECONDS = 1e-3
AHEAD_JOBS = 16
REPORT_LAG_SECONDS = 2  # the most that a worker's usage is out of date


class WorkerHandle(ABC):
    least_ahead = 1  # jobs that are sent whatever they cost

    def __init__(self, worker_id: str, device: str) -> None:
        self.id = worker_id
        self.device = device
        self.state: State = "starting"
        self.hello: Hello | None = None
        self.pid: int | None = None
        self.node = ""
        self.incarnation: str | None = None
        self.restarts = 0
        self.reason = ""  # why it last ended
        self.usage = Usage()
        self.queue = FairQueue()
        self.sent: deque[Ticket] = deque()
        self.answered = 0
        self._sent_cost = 0.0
        self._expected_workspaces = 0
        self._expected_until = 0.0

    @abstractmethod
    def transmit(self, ticket: Ticket) -> None:
        """Jobs are answered in the order that they are transmitted."""

    def stop(self, ticket: Ticket) -> None:
        """Ask for a transmitted job to end at its next step."""
        ticket.stop_flag.view[0] = 1

    @property
    def load(self) -> float:
        return self.queue.cost + self._sent_cost

    @property
    def workspaces(self) -> int:
        """Reports lag, and going by them would put a burst of new workspaces on one worker."""
        is_recent = time.monotonic() < self._expected_until
        return self._expected_workspaces if is_recent else self.usage.workspaces

    def expect_workspaces(self, more: int) -> None:
        self._expected_workspaces = max(0, self.workspaces + more)
        self._expected_until = time.monotonic() + REPORT_LAG_SECONDS

    def fits(self, device: str) -> bool:
        return device == "auto" or device in (self.device, self.device.partition(":")[0])

    def accept(self, ticket: Ticket) -> None:
        if self.sent:
            self.queue.push(ticket)
            self._send_ahead()
        else:  # so the queue is empty too
            self._send(ticket)

    def withdraw(self, ticket: Ticket) -> None:
        if ticket in self.sent:
            self.stop(ticket)
        else:
            self.queue.discard(ticket)

    def receive(self, answer: Answer) -> None:
        ticket = self.sent.popleft()
        self.answered += 1
        self._sent_cost = self._sent_cost - ticket.cost if self.sent else 0
        ticket.finish(answer, self.device, self.hello.backend if self.hello else "")
        ticket.arena.release()
        self._send_ahead()

    def take_back_all(self) -> list[Ticket]:
        """Once the worker can no longer write to their memory. The first job may be to blame."""
        tickets = list(self.sent)
        if tickets:
            tickets[0].workers_lost += 1
            tickets[0].suspect_node = self.node
        for ticket in tickets:
            ticket.arena.release()
        self.sent.clear()
        self._sent_cost = self._expected_until = 0
        return tickets + [self.queue.pop() for _ in range(len(self.queue))]

    def _has_room(self) -> bool:
        return len(self.sent) < (
            AHEAD_JOBS if self._sent_cost < AHEAD_SECONDS else self.least_ahead
        )

    def _send_ahead(self) -> None:
        while self.queue and self._has_room():
            ticket = self.queue.pop()
            if not ticket.outcome.done():
                self._send(ticket)

    def _send(self, ticket: Ticket) -> None:
        ticket.arena.hold()
        self.sent.append(ticket)
        self._sent_cost += ticket.cost
        self.transmit(ticket)
