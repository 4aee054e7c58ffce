"""The state of one request and its reply, and the methods that read and write their bytes."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import parse_qsl

import orjson
from starlette.types import Message, Receive, Scope, Send

from opserve.http.connection import COPIED_BYTES, SCOPE_KEY, Connection
from opserve.http.request_ids import request_id_from
from opserve.pool.ticket import Outcome
from opserve.problems import invalid
from opserve.teams import NO_TEAM
from opserve_client.wire.message import JSON, Body

MAX_QUERY_FIELDS = 1024
_TLS_SLICE = 1 << 18


class Reply(NamedTuple):
    body: Body
    media_type: str | None = JSON
    status: int = 200
    headers: Mapping[str, str] = {}

    @classmethod
    def of_json(cls, document: object, status: int = 200) -> "Reply":
        text = orjson.dumps(document)
        return cls(Body(len(text), [text]), status=status)


NO_CONTENT = Reply(Body(0, []), None, 204)


def _batches(pieces: Iterable[bytes | memoryview]) -> Iterator[list[bytes | memoryview]]:
    """Join short pieces into larger ones, since each write costs a system call."""
    batch, length = [], 0
    for piece in pieces:
        batch.append(piece)
        length += len(piece)
        if length > COPIED_BYTES:
            yield batch
            batch, length = [], 0
    yield batch


def _slices(pieces: Iterable[bytes | memoryview]) -> Iterator[memoryview]:
    for view in (memoryview(piece) for piece in pieces):
        yield from (view[at : at + _TLS_SLICE] for at in range(0, len(view), _TLS_SLICE))


class Exchange:
    is_event_stream = False  # and its reply has begun

    def __init__(self, scope: Scope, receive: Receive) -> None:
        self.started = time.perf_counter()
        self.scope = scope
        self.receive = receive
        self.connection: Connection = scope.pop(SCOPE_KEY)  # popped to avoid a reference cycle
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.request_id = request_id_from(self.headers.get(b"x-request-id"))
        self.team = NO_TEAM
        # For metrics and the log. These come from fixed sets, never from the caller.
        self.route = ""
        self.op = ""
        self.stored: str | None = None  # a stored op with its version, such as m@3
        self.status = 0
        self.code = ""
        self.bytes_in = self.bytes_out = 0
        self.batch = 1  # the calls that ran as one
        self.stages: dict[str, float] = {}
        self._stage_began = self.started
        scope["state"].update(exchange=self, request_id=self.request_id)

    @staticmethod
    def of(scope: Scope) -> "Exchange":
        exchange: Exchange = scope["state"]["exchange"]
        return exchange

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")

    def query(self) -> list[tuple[str, str]]:
        text = self.scope["query_string"].decode(errors="replace")
        if text.count("&") >= MAX_QUERY_FIELDS:
            raise invalid(f"query: expected at most {MAX_QUERY_FIELDS} parameters, got more")
        return parse_qsl(text, keep_blank_values=True) if text else []

    def end_stage(self, name: str) -> None:
        now = time.perf_counter()
        self.stages[name], self._stage_began = now - self._stage_began, now

    def record_work(self, outcome: Outcome) -> None:
        compute, self.batch = outcome.answer.seconds, outcome.answer.batch
        self.stages.update(queue=max(0, outcome.seconds - compute), compute=compute)
        self._stage_began = time.perf_counter()

    async def send(self, message: Message) -> None:
        """The ASGI `send` at the end of the middleware chain, in place of uvicorn's own."""
        connection = self.connection
        if message["type"] == "http.response.start":
            if connection.flow.write_paused:  # the client is not reading its earlier replies
                await connection.drain()
            self.status = message["status"]
            request_id = b"x-request-id", self.request_id.encode()
            connection.begin_reply(self.status, [*message["headers"], request_id])
        elif message.get("more_body"):
            await self._stream([[message["body"]]])
        else:
            self._write([message.get("body", b"")])
            connection.end_reply()

    async def send_reply(self, send: Send, reply: Reply) -> None:
        """Send a reply. When this returns or is cancelled, the socket no longer uses its memory."""
        (length, pieces), media_type, status, more_headers = reply
        headers = [(name.encode(), value.encode()) for name, value in more_headers.items()]
        if media_type:
            headers.append((b"content-type", media_type.encode()))
        if status != 204:
            headers.append((b"content-length", b"%d" % length))
        await send({"type": "http.response.start", "status": status, "headers": headers})
        last = b""
        if length <= COPIED_BYTES:
            last = b"".join(pieces)
        elif self.scope["scheme"] == "https":  # each write is encrypted into a copy
            await self.send_pieces(pieces)
        else:  # generated pieces are sent one at a time, to bound memory
            await self._stream([pieces] if isinstance(pieces, list) else _batches(pieces))
        await send({"type": "http.response.body", "body": last})

    async def send_pieces(self, pieces: Iterable[bytes | memoryview]) -> None:
        await self._stream(_batches(_slices(pieces)))

    def _write(self, pieces: Sequence[bytes | memoryview]) -> None:
        self.bytes_out += sum(map(len, pieces))
        self.connection.write(pieces)

    async def _stream(self, writes: Iterable[Sequence[bytes | memoryview]]) -> None:
        try:
            for number, pieces in enumerate(writes):
                if number:  # drain() does not yield to other tasks if the client keeps up
                    await asyncio.sleep(0)
                self._write(pieces)
                await self.connection.drain()
        except BaseException:
            self.connection.transport.abort()
            raise
