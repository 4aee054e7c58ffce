"""Keep long encodes and decodes off the event loop."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from opserve.memory import Lease

T = TypeVar("T")

THREADS_PER_KEY = 4


@functools.lru_cache(maxsize=16)
def _threads_of(owner: str) -> ThreadPoolExecutor:
    """The thread pool of one API key, so that its work never queues behind another key's."""
    return ThreadPoolExecutor(THREADS_PER_KEY, thread_name_prefix="codec")


async def run_work(lease: Lease, work: Callable[[], T], *, is_long: bool) -> T:
    """Run work, on a thread if it is long. The thread holds the lease, in case of cancellation."""
    if not is_long:
        return work()
    loop = asyncio.get_running_loop()
    lease.hold()
    # Cancelled work stays in the threads' queue, where it must not keep the request alive.
    pending = [work]
    future = _threads_of(lease.owner).submit(lambda: pending.pop()())
    future.add_done_callback(lambda _: pending.clear())
    future.add_done_callback(lambda _: loop.call_soon_threadsafe(lease.release))
    try:
        return await asyncio.wrap_future(future)
    finally:
        del future  # its exception's traceback leads back here, and the cycle would hold the body
