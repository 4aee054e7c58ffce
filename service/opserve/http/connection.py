"""uvicorn's HTTP connection, with what a tensor service needs added: bodies read straight into
their final memory, replies in one write, a way to know that a reply has left, timeouts, and
cancelling on disconnect.

It extends uvicorn's internals, which is why uvicorn is pinned to one minor version.
"""

import asyncio
import contextlib
import fcntl
import struct
import termios
from collections.abc import Sequence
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
COPIED_BYTES = 1 << 16  # a write of no more than this is copied
_TICKS = 4  # looks at each connection in one timeout


# What each read goes to first. It is parsed before the next read, so all connections share it.
_SCRATCH = memoryview(bytearray(1 << 16))


class _Reader(asyncio.BufferedProtocol):
    """Stands between a plain socket and its connection, so that a body can be read uncopied."""

    def __init__(self, connection: "Connection") -> None:
        self.target: memoryview | None = None  # the rest of the body that is being awaited
        self._connection = connection

    def get_buffer(self, sizehint: int) -> memoryview:
        return self.target or _SCRATCH

    def buffer_updated(self, nbytes: int) -> None:
        if not self.target:
            self._connection.data_received(_SCRATCH[:nbytes])
            return
        self._connection.bytes_received += nbytes
        self.target = self.target[nbytes:] or None
        if not self.target:
            self._connection.on_body_read()

    def connection_lost(self, exc: Exception | None) -> None:
        self._connection.connection_lost(exc)

    def pause_writing(self) -> None:
        self._connection.pause_writing()

    def resume_writing(self) -> None:
        self._connection.resume_writing()


class Connection(HttpToolsProtocol):
    client_timeout: ClassVar[float]

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.bytes_received = self.bytes_sent = 0
        self.is_stalled = False
        self._reader: _Reader | None = None
        if self.scheme == "http":  # TLS has to decrypt into a buffer of its own anyway
            self._reader = _Reader(self)
            transport.set_protocol(self._reader)
        self._head = b""  # of a reply, until it can leave in one packet with the body
        self._handler: asyncio.Task[None] | None = None
        self._active: RequestResponseCycle | None = None
        self._phase = "head"  # what is awaited from the client: "head", "body" or "nothing"
        self._head_bytes = 0
        self._progress: object = None
        self._quiet_ticks = 0
        self._tick = min(self.client_timeout, self.timeout_keep_alive) / _TICKS
        self._timer = self.loop.call_later(self._tick, self._watch)

    def connection_lost(self, exc: Exception | None) -> None:
        self.abandon()
        self._timer.cancel()
        super().connection_lost(exc)

    def _new_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def data_received(self, data: bytes | memoryview) -> None:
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
        if self._phase == "body" and len(data) == len(_SCRATCH) and not self.cycle.response_started:
            self.flow.pause_reading()  # until the handler has somewhere to put the rest

    def _decline_upgrade(self, rest: bytes | memoryview) -> None:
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
            super().on_headers_complete()
            self._phase, self._head_bytes = "body", 0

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
        self._active = cycle
        self._handler = self.loop.create_task(cycle.run_asgi(app))
        self._handler.add_done_callback(self.tasks.discard)
        self.tasks.add(self._handler)

    async def read_into(self, target: memoryview) -> None:
        """Read the whole body of the current request, whose Content-Length is `len(target)`."""
        cycle, filled = self._current(), 0
        while True:
            target[filled : filled + len(cycle.body)] = cycle.body
            filled += len(cycle.body)
            cycle.body = bytearray()
            if not cycle.more_body:
                return
            if self._reader and not cycle.waiting_for_100_continue:
                self._reader.target = target[filled:]
            try:
                cycle.body = bytearray((await cycle.receive()).get("body", b""))  # type: ignore[call-overload]
            except asyncio.CancelledError:
                self.transport.abort()
                raise
            finally:
                if self._reader:  # nothing more may land in memory that may be given back
                    self._reader.target = None

    def on_body_read(self) -> None:
        """The parser has not seen the end of this body, so the next request needs a new one."""
        self._new_parser()
        self.on_message_complete()

    def _current(self) -> RequestResponseCycle:
        if self._active is None:
            raise RuntimeError("no request is being handled")
        return self._active

    def begin_reply(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        """The headers must include the body's length, if it has a body."""
        cycle = self._current()
        # Had it held back its body, the client's next request would be taken for that.
        if cycle.waiting_for_100_continue or not cycle.keep_alive:
            cycle.keep_alive = False
            headers.append((b"connection", b"close"))
        cycle.response_started, cycle.waiting_for_100_continue = True, False
        lines = b"\r\n".join(map(b": ".join, cycle.default_headers + headers))
        self._head = b"%s%s\r\n\r\n" % (STATUS_LINE[status], lines)

    def write(self, pieces: Sequence[bytes | memoryview]) -> None:
        """More of the reply's body. A long one is sent from where it lies, so `drain` after it."""
        cycle, head, self._head = self._current(), self._head, b""
        pieces = () if cycle.scope["method"] == "HEAD" else pieces
        length = sum(map(len, pieces))
        self.bytes_sent += length
        if cycle.disconnected or self.transport.is_closing():
            return
        if length > COPIED_BYTES:
            self.transport.writelines([head, *pieces])
        elif length or head:
            self.transport.write(b"".join([head, *pieces]))

    def end_reply(self) -> None:
        """As uvicorn would, less a timer for each request: `_watch` closes idle connections."""
        cycle = self._current()
        cycle.response_complete = True
        cycle.message_event.set()
        if not cycle.keep_alive:
            self.transport.close()
        elif not self.transport.is_closing():
            self.flow.resume_reading()
            if self.pipeline:
                self._start_asgi_task(*self.pipeline.pop())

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
        self._timer = self.loop.call_later(self._tick, self._watch)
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
        if self._quiet_ticks * self._tick >= patience:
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
