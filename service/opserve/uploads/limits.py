"""Bound the uploads that are being written, which no record counts yet."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from opserve.problems import ProblemError
from opserve.turns import Turns

AT_ONCE = 2


class UploadSlots:
    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(AT_ONCE)
        self._turns = Turns()

    @contextlib.asynccontextmanager
    async def taken_by(self, owner: str) -> AsyncIterator[None]:
        """Hold a slot. An API key gets at most one, so it cannot block other keys."""
        async with contextlib.AsyncExitStack() as stack:
            if owner:
                await stack.enter_async_context(self._turns.alone(owner))
            await stack.enter_async_context(self._slots)
            yield


def check_size(name: str, nbytes: int, most: int) -> None:
    """Refuse, before it is written, a version that could never fit."""
    if nbytes > most:
        expected = f"expected at most {most} bytes (--max-stored-bytes)"
        raise ProblemError("out_of_memory", f"{name}: {expected}, but it would hold {nbytes}")
