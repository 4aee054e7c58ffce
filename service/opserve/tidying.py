"""Give back the memory that a burst of calls has left behind."""

import asyncio
import gc
import sys

from opserve.memory import SharedMemory
from opserve_kernels.host import release_free_memory

_TRIM_SECONDS = 30
_MOST_SPARES = 256  # of each kind of object that asyncio and uvloop keep for reuse


async def _renew_spares() -> None:
    """Replace the objects in asyncio's and uvloop's free lists with newer ones.

    Python frees its heap 1 MiB at a time, and the objects that a burst leaves in those lists are
    scattered over it. So take them all, and release newer objects first, to refill the lists.
    """
    loop = asyncio.get_running_loop()
    future = loop.create_future()
    held = []
    for _ in range(2 * _MOST_SPARES):
        timer = loop.call_later(1, int)
        timer.cancel()
        held.append((timer, loop.call_soon(int), iter(future)))
    del timer
    await asyncio.sleep(0)  # until the loop has let go of them
    while held:
        held.pop()


async def keep_tidy(memory: SharedMemory) -> None:
    while True:
        for _ in range(_TRIM_SECONDS):
            await asyncio.sleep(1)
            if memory.close_unused():
                break
        sys._clear_type_cache()  # this cache also keeps scattered objects alive
        await _renew_spares()
        gc.collect()  # an idle Python never looks for garbage
        await asyncio.to_thread(release_free_memory)
