"""uvicorn's HTTP connection, with what a tensor service needs added: bodies read straight into
their final memory, a way to know that a reply has left, timeouts, and cancelling on disconnect.

It extends uvicorn's internals, which is why uvicorn is pinned to one minor version.
"""

import asyncio
import contextlib
import fcntl
import struct
import termios
from collections.abc import Callable
from typing import Any, ClassVar

import httptools
import orjson
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from opserve.http.request_ids import new_request_id
from opserve.problems import MEDIA_TYPE, ProblemError

SCOPE_KEY = "opserve.connection"
MAX_HEAD_BYTES = 1 << 16
_TICKS = 4  # looks at each connection in one timeout


class _DirectReader(asyncio.BufferedProtocol):
    """Stands in for the connection while the socket is read into a body's memory, uncopied."""

    def __init__(
        self, connection: "Connection", target: memoryview, done: Callable[[], None]
    ) -> None:
        self._connection = connection
        self._rest = target
        self._done = done

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._rest

    def buffer_updated(self, nbytes: int) -> None:
        self._connection.bytes_received += nbytes
        self._rest = self._rest[nbytes:]
        if not len(self._rest):
            self._done()

    def connection_lost(self, exc: Exception | None) -> None:
        self._connection.connection_lost(exc)

    def pause_writing(self) -> None:
        self._connection.pause_writing()

    def resume_writing(self) -> None:
        self._connection.resume_writing()


class _HeadJoiner:
    """Sends a reply's head with the start of its body, which saves a packet and a wake-up."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.close, self.is_closing = transport.close, transport.is_closing
        self._transport = transport
        self._head: bytes | None = None

    def write(self, data: bytes | memoryview) -> None:
        if self._head is None and data[:10] != b"HTTP/1.1 1":  # 100 Continue goes at once
            self._head = bytes(data)
        elif self._head:
            self._transport.writelines((self._head, data))
            self._head = b""
        else:
            self._transport.write(data)


class Connection(HttpToolsProtocol):
    client_timeout: ClassVar[float]

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.bytes_received = self.bytes_sent = 0
        self.is_stalled = False
        self._handler: asyncio.Task[None] | None = None
        self._active: RequestResponseCycle | None = None
        self._phase = "head"  # what is awaited from the client: "head", "body" or "nothing"
        self._head_bytes = 0
        self._progress: object = None
        self._quiet_ticks = 0
        self._timer = self.loop.call_later(self.client_timeout / _TICKS, self._watch)

    def connection_lost(self, exc: Exception | None) -> None:
        self.abandon()
        self._timer.cancel()
        super().connection_lost(exc)

    def _new_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self.bytes_received += len(data)
        self._head_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._refuse("malformed_body", "expected an HTTP/1.1 request, got something else")
        if self._head_bytes > MAX_HEAD_BYTES:
            self._refuse("too_large", f"expected at most {MAX_HEAD_BYTES} bytes of headers")

    def _decline_upgrade(self, rest: bytes) -> None:
        """The parser drops the body of a request that offers an upgrade, as Java's client and
        `curl --http2` do. So the request is read again without the offer."""
        lines = [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        if len(lines) == len(self.headers):
            self._refuse("malformed_body", "expected a request for a path, got one for a tunnel")
            return
        start = b"%s %s HTTP/1.1" % (self.parser.get_method(), self.url)
        self._new_parser()
        self.data_received(b"\r\n".join([start, *lines, b"", rest]))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._phase = "head"

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._phase, self._head_bytes = "body", 0
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._phase == "body":
            self._phase = "nothing"
            super().on_message_complete()
            if not self.pipeline:
                self.flow.resume_reading()  # or a disconnect would go unseen

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        cycle.scope[SCOPE_KEY] = self  # type: ignore[literal-required]
        if cycle.scope["method"] == "POST":
            cycle.transport = _HeadJoiner(self.transport)  # type: ignore[assignment]
        self._active = cycle
        self._handler = self.loop.create_task(cycle.run_asgi(app))
        self._handler.add_done_callback(self.tasks.discard)
        self.tasks.add(self._handler)

    @property
    def awaits_continue(self) -> bool:
        """Whether the client holds back a body that it has announced."""
        return bool(self._active and self._active.waiting_for_100_continue)

    async def read_into(self, target: memoryview) -> None:
        """Read the whole body of the current request, whose Content-Length is `len(target)`."""
        cycle, filled = self._active, 0
        if cycle is None:
            raise RuntimeError("no request is being handled")
        while True:
            target[filled : filled + len(cycle.body)] = cycle.body
            filled += len(cycle.body)
            cycle.body = bytearray()
            if not cycle.more_body:
                return
            if self.scheme == "http" and not self.awaits_continue:
                await self._read_directly(target[filled:])
            else:  # TLS has to decrypt into a buffer of its own anyway
                cycle.body = bytearray((await cycle.receive()).get("body", b""))  # type: ignore[call-overload]

    async def _read_directly(self, target: memoryview) -> None:
        arrived = self.loop.create_future()

        def done() -> None:
            self._switch_to(self)
            self._new_parser()
            self.on_message_complete()
            if not arrived.done():
                arrived.set_result(None)

        self._switch_to(_DirectReader(self, target, done))
        try:
            await arrived
        except asyncio.CancelledError:
            self.transport.abort()  # so that nothing more lands in memory that is being given back
            raise

    def _switch_to(self, protocol: asyncio.BaseProtocol) -> None:
        """uvloop chooses how it reads only when reading starts."""
        self.flow.pause_reading()
        self.transport.set_protocol(protocol)
        self.flow.resume_reading()

    async def drain(self) -> None:
        """Return once the transport no longer refers to anything that was written."""
        if self.transport.is_closing():
            await asyncio.sleep(self.client_timeout)  # connection_lost cancels this
        elif self.transport.get_write_buffer_size():
            self.transport.set_write_buffer_limits(0, 0)
            await self.flow.drain()
            if not self.transport.is_closing():
                self.transport.set_write_buffer_limits()

    def _unsent(self) -> int:
        """The kernel's share shows a slow reader's progress long before the transport's does."""
        unsent = self.transport.get_write_buffer_size()
        with contextlib.suppress(OSError, ValueError, AttributeError):
            socket = self.transport.get_extra_info("socket")
            unsent += struct.unpack("i", fcntl.ioctl(socket, termios.TIOCOUTQ, bytes(4)))[0]
        return unsent

    def _watch(self) -> None:
        self._timer = self.loop.call_later(self.client_timeout / _TICKS, self._watch)
        is_handling = self._active is not None and not self._active.response_complete
        progress: object
        if self.transport.get_write_buffer_size():
            progress = "reply", self._unsent(), self._active, self.bytes_sent
        elif is_handling:
            awaited = self._phase == "body" and self._active is self.cycle
            progress = ("body", self.bytes_received) if awaited else None
        else:  # a head, or the rest of a refused body, gets one timeout however it trickles
            progress = self._phase, self._active
        self._quiet_ticks = self._quiet_ticks + 1 if progress and progress == self._progress else 0
        self._progress = progress
        is_idle = progress == ("nothing", self._active)
        patience = self.timeout_keep_alive if is_idle else self.client_timeout
        if self._quiet_ticks >= _TICKS * patience / self.client_timeout:
            self._cut_off(is_handling=is_handling)

    def _cut_off(self, *, is_handling: bool) -> None:
        self.is_stalled = True
        if self.transport.get_write_buffer_size():
            self.transport.abort()
        elif is_handling or self._phase == "head":
            part = "body" if is_handling else "headers"
            waited = f"within {self.client_timeout:g} s (--client-timeout)"
            self._refuse("slow_client", f"expected the rest of the request's {part} {waited}")
        else:
            self.transport.close()

    def _refuse(self, code: str, detail: str) -> None:
        """Answer and hang up, for faults that are found below the application."""
        self.flow.pause_reading()
        pending = self._active if self._active and not self._active.response_complete else None
        if pending and (pending.response_started or not pending.more_body):
            pending.keep_alive = False  # the fault is in what follows it, so it keeps its own reply
            return
        request_id = pending and pending.scope["state"].get("request_id")
        self.abandon()
        if not self.transport.is_closing():
            problem = ProblemError(code, detail)
            body = orjson.dumps(problem.document())
            head = (
                f"content-type: {MEDIA_TYPE}\r\ncontent-length: {len(body)}\r\n"
                f"x-request-id: {request_id or new_request_id()}\r\nconnection: close\r\n\r\n"
            )
            self.transport.write(STATUS_LINE[problem.status] + head.encode() + body)
            self.transport.close()

    def hang_up(self) -> None:
        """For a handler that was cancelled: its outcome is unknown, which no reply could say."""
        if self._active and not self._active.disconnected:
            self._active.disconnected = True
            self.transport.abort()

    def abandon(self) -> None:
        """End the handling of the current request, which will get no reply from its handler."""
        active = self._active
        if self._handler and active and not (active.response_complete or active.disconnected):
            active.disconnected = True
            self._handler.cancel()
