"""Store an ONNX file, which a child process reads."""

import asyncio
import logging
import os
import signal
import sys
from pathlib import Path

import orjson

from opserve.memory import Block, Lease, SharedMemory
from opserve.pool.process import child_environment
from opserve.problems import ProblemError, StartError, invalid
from opserve.store.changes import Change
from opserve.store.snapshot import Snapshot
from opserve.store.store import Store, disk_errors
from opserve.teams import NO_TEAM
from opserve.uploads.limits import UploadSlots
from opserve.uploads.reader_order import ReaderOrder

logger = logging.getLogger(__name__)

# The limit on a reader's CPU time. The request's own timeout bounds its waits for the disk.
BASE_SECONDS, BYTES_PER_SECOND = 20, 20 << 20
_LARGEST_FILE = 2 << 30  # protobuf's limit


class OnnxReaders:
    def __init__(self) -> None:
        self._slots = UploadSlots()

    async def put(self, change: Change, source: Block | Path) -> Snapshot:
        """Store an ONNX model. `source` is an upload, or a file that the operator has named."""
        folder, settings = await change.store.new_folder(change.lease), change.store.settings
        length = _LARGEST_FILE if isinstance(source, Path) else len(source.view)
        seconds = BASE_SECONDS + length // BYTES_PER_SECOND
        order = ReaderOrder(
            change.name,
            str(folder),
            change.is_durable,
            settings.max_nodes,
            settings.stored_bytes,
            seconds,
        )
        if isinstance(source, Path):
            order = order._replace(path=str(source))
        else:
            buffer = next(b for b in change.lease.buffers if b.number == source.buffer)
            order = order._replace(upload=(buffer.descriptor, source.offset, length))
        async with self._slots.taken_by(change.team.owner):
            nbytes = source.stat().st_size if isinstance(source, Path) else length
            digest = await change.write(folder, nbytes, lambda: _run_reader(order))
            return await change.commit(folder, source=digest)

    async def put_named_files(self, store: Store, memory: SharedMemory) -> None:
        """Store the files that --op names. One replaces only an op that --op made."""
        for name, path in store.settings.op:
            change = Change(store, name, NO_TEAM, Lease(memory))
            try:
                await change.check_can_put()
                await self.put(change, path)
            except ProblemError as problem:
                cause = problem.detail.removeprefix(f"{name}: ").removeprefix("body: ")
                raise StartError(f"--op {name}={path}: {cause}") from None
            finally:
                change.lease.release()


async def _run_reader(order: ReaderOrder) -> str | None:
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "opserve.uploads.reader", orjson.dumps(tuple(order))),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        pass_fds=order.upload[:1] if order.upload else (),
        env=child_environment(),
        start_new_session=True,
    )
    try:
        output, complaint = await child.communicate()
    finally:
        if child.returncode is None:
            child.kill()
            await child.wait()  # or it might write into a folder that is being removed
    if child.returncode:
        raise _failure(order, child.returncode, complaint.decode(errors="replace"))
    answer = orjson.loads(output)
    if "problem" in answer:
        raise ProblemError(*answer["problem"])
    if "errno" in answer:
        with disk_errors():
            raise OSError(answer["errno"], os.strerror(answer["errno"]))
    digest: str | None = answer["digest"]
    return digest


def _failure(order: ReaderOrder, status: int, complaint: str) -> ProblemError:
    logger.warning("the reader of %s ended with %s: %s", order.name, status, complaint[-2000:])
    if status in (-signal.SIGKILL, -signal.SIGXCPU):
        cause = f"took over {order.seconds} s of CPU time, or more memory than there is"
    elif "MemoryError" in complaint or "bad_alloc" in complaint:
        cause = "took far more memory than its size warrants"
    else:
        cause = "failed; the log has the cause"
    return invalid(f"body: expected an ONNX file that can be read, but reading this one {cause}")
