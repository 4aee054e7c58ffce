"""Order the requests that use the same resource, such as one workspace."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class _Lock:
    def __init__(self, *, is_shared: bool) -> None:
        self.holders = 1
        self.is_shared = is_shared
        self.waiting: OrderedDict[asyncio.Future[None], bool] = OrderedDict()  # True for a reader


class Turns:
    """A readers-writer lock for each name.

    Unlike `asyncio.Lock`, it does not search its queue when a waiter is cancelled.
    """

    def __init__(self) -> None:
        self._locks: dict[str, _Lock] = {}  # only those that are held

    def is_taken(self, name: str) -> bool:
        return name in self._locks

    async def take(self, name: str, *, is_shared: bool = False) -> None:
        if (lock := self._locks.get(name)) is None:
            self._locks[name] = _Lock(is_shared=is_shared)
            return
        if is_shared and lock.is_shared and not lock.waiting:
            lock.holders += 1
            return
        turn = asyncio.get_running_loop().create_future()
        lock.waiting[turn] = is_shared
        try:
            await turn
        except asyncio.CancelledError:
            if turn.cancelled():
                lock.waiting.pop(turn, None)
                _admit_next(lock)
            else:  # it was granted the lock just as it was cancelled
                self.pass_on(name)
            raise

    def pass_on(self, name: str) -> None:
        lock = self._locks[name]
        lock.holders -= 1
        _admit_next(lock)
        if not lock.holders:
            del self._locks[name]

    @asynccontextmanager
    async def alone(self, name: str) -> AsyncIterator[None]:
        await self.take(name)
        try:
            yield
        finally:
            self.pass_on(name)


def _admit_next(lock: _Lock) -> None:
    while lock.waiting:
        turn, is_shared = next(iter(lock.waiting.items()))
        if not turn.cancelled():
            if lock.holders and not (is_shared and lock.is_shared):
                return
            lock.holders, lock.is_shared = lock.holders + 1, is_shared
            turn.set_result(None)
        del lock.waiting[turn]
