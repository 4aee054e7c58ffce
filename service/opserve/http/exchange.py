"""One request and its reply: what is known of it so far, and how bytes come in and go out."""

import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from urllib.parse import parse_qsl

import orjson
from starlette.types import Receive, Scope, Send

from opserve.http.connection import SCOPE_KEY, Connection
from opserve.http.request_ids import request_id_from
from opserve.pool.ticket import Outcome
from opserve.problems import invalid
from opserve_client.wire.message import JSON, Body

# Smaller replies are copied and sent at once with their headers. Larger ones go as views.
COPIED_REPLY = 1 << 16
MAX_QUERY_FIELDS = 1024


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


class Exchange:
    def __init__(self, scope: Scope, receive: Receive) -> None:
        self.started = time.perf_counter()
        self.scope = scope
        self.receive = receive
        self.connection: Connection = scope[SCOPE_KEY]
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.request_id = request_id_from(self.headers.get(b"x-request-id"))
        self.owner = ""
        # For metrics and the log. These come from fixed sets, never from the caller.
        self.route = ""
        self.op = ""
        self.status = 0
        self.code = ""
        self.bytes_in = self.bytes_out = 0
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
        compute = outcome.answer.seconds
        self.stages.update(queue=max(0, outcome.seconds - compute), compute=compute)
        self._stage_began = time.perf_counter()

    async def send_reply(self, send: Send, reply: Reply) -> None:
        """When this returns or is cancelled, the socket is done with the reply's memory."""
        headers = [(name.encode(), value.encode()) for name, value in reply.headers.items()]
        if reply.media_type:
            headers.append((b"content-type", reply.media_type.encode()))
        if reply.status != 204:
            headers.append((b"content-length", b"%d" % reply.body.length))
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        last = b""
        if reply.body.length <= COPIED_REPLY:
            last = b"".join(reply.body.pieces)
        else:
            await self._stream(send, reply.body.pieces)
        await send({"type": "http.response.body", "body": last})

    async def _stream(self, send: Send, pieces: Iterable[bytes | memoryview]) -> None:
        try:
            for piece in pieces:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                if len(piece) > COPIED_REPLY:
                    await self.connection.drain()
            await self.connection.drain()
        except BaseException:
            self.connection.transport.abort()
            raise
