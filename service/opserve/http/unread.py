"""Bound the replies that no call's memory covers, such as descriptions, while they wait unread."""

import asyncio


class UnreadReplies:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._total = 0
        self._bytes: dict[asyncio.Transport, int] = {}  # the oldest first

    def add(self, transport: asyncio.Transport, nbytes: int) -> None:
        """Past the limit, the clients that have kept a reply waiting longest are cut off."""
        self.remove(transport)
        self._total += nbytes
        while self._bytes and self._total > self._limit:
            oldest = next(iter(self._bytes))
            self.remove(oldest)
            oldest.abort()
        self._bytes[transport] = nbytes

    def remove(self, transport: asyncio.Transport) -> None:
        self._total -= self._bytes.pop(transport, 0)
