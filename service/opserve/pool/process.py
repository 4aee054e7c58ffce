"""A child process, such as a local worker, and the two sockets that lead to it."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable

from opserve.memory import Buffer
from opserve.pool.ticket import Ticket
from opserve.protocol import link
from opserve.protocol.environment import WORKER_ENVIRONMENT
from opserve.protocol.jobs import Run


class Process(asyncio.Protocol):
    def __init__(
        self,
        config: tuple[object, ...],
        on_message: Callable[[object], None],
        module: str = "opserve.worker",
    ) -> None:
        self.silent_ticks = 0
        self._config = config
        self._on_message = on_message
        self._unframer = link.Unframer()
        self._known_buffers: set[int] = set()
        self._closed = asyncio.Event()
        self._transport: asyncio.Transport | None = None
        self._orders, their_orders = socket.socketpair()
        self._descriptors, their_descriptors = socket.socketpair()
        self._descriptors.setblocking(False)
        self._unsent_descriptors: deque[list[int]] = deque()
        with their_orders, their_descriptors:
            passed = their_orders.fileno(), their_descriptors.fileno()
            # Its own session keeps Ctrl-C from it, so it can finish what the front end accepted.
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *map(str, passed)],
                stdin=subprocess.DEVNULL,
                pass_fds=passed,
                env=child_environment(),
                start_new_session=True,
            )
        self.pid = self._child.pid

    async def run(self) -> str:
        """Deliver messages until the process is dead and reaped, and say how it ended."""
        loop = asyncio.get_running_loop()
        try:
            self._transport, _ = await loop.create_unix_connection(lambda: self, sock=self._orders)
            self.write(list(self._config))  # plug-ins may make it too long for a command line
            await self._closed.wait()
        finally:
            self.kill()
            self._unsent_descriptors.clear()
            loop.remove_writer(self._descriptors)
            self._descriptors.close()
            while (status := self._child.poll()) is None:
                await asyncio.sleep(0.002)
        return f"it was killed by signal {-status}" if status < 0 else f"it exited with {status}"

    def kill(self) -> None:
        self._child.kill()

    def data_received(self, data: bytes) -> None:
        self.silent_ticks = 0
        for message in self._unframer.feed(data):
            self._on_message(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed.set()

    def write(self, message: object) -> None:
        if self._transport is not None and not self._transport.is_closing():
            self._transport.write(link.frame(message))

    def send(self, ticket: Ticket) -> None:
        """Send a job to the child, as a `link.Order`."""
        buffers = ticket.lease.buffers if ticket.lease else ()
        new = [buffer for buffer in buffers if buffer.number not in self._known_buffers]
        sizes = self._introduce(new, ticket) if new else []
        job = tuple(ticket.job) if isinstance(ticket.job, Run) else ticket.job
        number, team, cost = ticket.number, ticket.team, ticket.cost
        self.write((number, team, cost, job, ticket.inputs, ticket.outputs, sizes))

    def _introduce(self, buffers: list[Buffer], ticket: Ticket) -> list[list[tuple[int, int]]]:
        """Pass on the descriptors of those buffers that the job uses."""
        places = [*ticket.inputs.values(), *ticket.outputs.values()]
        used = {number for number, _, size, _ in places if size}
        new = [buffer for buffer in buffers if buffer.number in used]
        self._known_buffers.update(used)
        batches = [
            new[at : at + link.MAX_DESCRIPTORS] for at in range(0, len(new), link.MAX_DESCRIPTORS)
        ]
        self._unsent_descriptors += ([buffer.descriptor for buffer in batch] for batch in batches)
        self._send_descriptors()
        return [[(buffer.number, buffer.size) for buffer in batch] for batch in batches]

    def _send_descriptors(self) -> None:
        """Send buffers' descriptors. They stay open, since a job holds its lease until answered."""
        if self._descriptors.fileno() < 0:
            return
        loop, unsent = asyncio.get_running_loop(), self._unsent_descriptors
        loop.remove_writer(self._descriptors)
        try:
            while unsent:
                socket.send_fds(self._descriptors, [b"+"], unsent[0])
                unsent.popleft()
        except BlockingIOError:
            loop.add_writer(self._descriptors, self._send_descriptors)
        except OSError:
            self.kill()

    def forget(self, buffer: int) -> None:
        with contextlib.suppress(KeyError):
            self._known_buffers.remove(buffer)
            self.write(link.Forget(buffer))


def child_environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if "OPSERVE_API_KEY" not in name}
    return WORKER_ENVIRONMENT | inherited
