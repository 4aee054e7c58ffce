"""Cache the JSON documents that describe every op. They change when an op is stored."""

import asyncio
import json
from collections.abc import Callable

from fastapi import Request, Response

from opserve.http.endpoint import Service
from opserve.http.exchange import Exchange
from opserve.store.snapshot import Snapshot
from opserve_client.wire.message import JSON
from opserve_kernels.cache import Cache


class Pages:
    """Builds each document once, on a thread, since many models would block the event loop."""

    def __init__(self, service: Service, make: Callable[[Snapshot], object]) -> None:
        self._service = service
        self._make = make
        self._texts: Cache[bytes] = Cache(8)  # each team has its own
        self._making = asyncio.Lock()

    async def answer(self, request: Request) -> Response:
        snapshot = await self._service.visible_ops(Exchange.of(request.scope))
        async with self._making:
            if (text := self._texts.get(snapshot.number)) is None:
                text = await asyncio.to_thread(lambda: _as_json(self._make(snapshot)))
                self._texts.put(snapshot.number, text)
        return Response(text, media_type=JSON)


def _as_json(document: object) -> bytes:
    """Encode with the standard library, since orjson refuses 2⁶⁴, which is a seed's limit."""
    return json.dumps(document, separators=(",", ":")).encode()
