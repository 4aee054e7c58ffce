"""Keep long encodes and decodes off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from opserve.memory import Arena

T = TypeVar("T")

_THREADS = ThreadPoolExecutor(4, thread_name_prefix="codec")


async def run_work(arena: Arena, work: Callable[[], T], *, is_long: bool) -> T:
    """A thread outlives a cancelled caller, so it holds the arena itself."""
    if not is_long:
        return work()
    loop = asyncio.get_running_loop()
    arena.hold()
    future = _THREADS.submit(work)
    future.add_done_callback(lambda _: loop.call_soon_threadsafe(arena.release))
    try:
        return await asyncio.wrap_future(future)
    finally:
        del future  # its exception's traceback leads back here, and the cycle would hold the body
