"""The front end's shared memory, and the in-flight budget that it is lent under."""

import math
import mmap
import os
import tempfile
import threading
import time
from collections.abc import Callable
from itertools import count

import numpy as np

from opserve.problems import ProblemError, too_large
from opserve.settings import Settings
from opserve_client.wire.message import Array, Memory

ALIGNMENT = 64
SMALLEST_BUFFER = 1 << 16
IDLE_SECONDS = 30
# Calls up to this size may also use the last part of the budget, which larger ones cannot fill.
SMALL_CALL = 1 << 20


class Buffer:
    """Anonymous, so it needs no room in /dev/shm and cannot outlive the processes that map it."""

    def __init__(self, number: int, size: int) -> None:
        self.number = number
        self.size = size
        self.idle_since = 0.0
        if hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("opserve")
        else:
            with tempfile.TemporaryFile() as file:
                self.descriptor = os.dup(file.fileno())
        try:
            os.ftruncate(self.descriptor, size)
            self.bytes = np.frombuffer(mmap.mmap(self.descriptor, size), np.uint8)
        except OSError:
            os.close(self.descriptor)
            raise
        self.address = self.bytes.ctypes.data


def _size_class(nbytes: int) -> int:
    """Eight classes to each doubling, so that a buffer is under an eighth too large."""
    step = max(SMALLEST_BUFFER, 1 << max(0, nbytes.bit_length() - 4))
    return max(1, math.ceil(nbytes / step)) * step


class SharedMemory:
    """Recycles buffers, because a fresh page costs more than most kernels spend on it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.budget = settings.inflight_bytes
        self.inflight = 0
        self.mapped = 0
        self.on_close: Callable[[int], object] = lambda number: None  # called from any thread
        self._headroom = min(self.budget // 16, 64 << 20)
        self._idle: dict[int, list[Buffer]] = {}
        self._numbers = count()
        self._lock = threading.RLock()

    def charge(self, arena: "Arena", nbytes: int) -> None:
        with self._lock:
            if arena.holders == 0:
                raise ProblemError("deadline_exceeded", "the call has ended")
            own, total = arena.charged + nbytes, self.inflight + nbytes
            if own > self.budget:
                raise too_large("memory", self.budget, "bytes in flight", "max-inflight-bytes", own)
            crowded = own > SMALL_CALL and total - own > self._headroom
            if total > self.budget - self._headroom * crowded:
                raise ProblemError(
                    "overloaded",
                    f"other calls hold {total - own} of the {self.budget} bytes that may be in "
                    f"flight (--max-inflight-bytes), and this one needs {own}; try again shortly",
                )
            arena.charged, self.inflight = own, total

    def lend(self, arena: "Arena", nbytes: int) -> Buffer:
        size = _size_class(nbytes)
        with self._lock:
            if idle := self._idle.get(size):
                buffer = idle.pop()
            else:
                self._make_room(size)
                try:
                    buffer = Buffer(next(self._numbers), size)
                except OSError as error:
                    detail = f"the service could not get {size} bytes of memory: {error.strerror}"
                    raise ProblemError("out_of_memory", detail) from None
                self.mapped += size
            arena.buffers.append(buffer)
            return buffer

    def take_back(self, arena: "Arena") -> None:
        now = time.monotonic()
        with self._lock:
            self.inflight -= arena.charged
            for buffer in arena.buffers:
                buffer.idle_since = now
                self._idle.setdefault(buffer.size, []).append(buffer)
            arena.buffers = []

    def close_unused(self) -> None:
        with self._lock:
            for buffer in self._idle_by_age():
                if time.monotonic() - buffer.idle_since > IDLE_SECONDS:
                    self._close(buffer)

    def _idle_by_age(self) -> list[Buffer]:
        idle = (buffer for buffers in self._idle.values() for buffer in buffers)
        return sorted(idle, key=lambda buffer: buffer.idle_since)

    def _make_room(self, size: int) -> None:
        if self.mapped + size > self.budget:
            for buffer in self._idle_by_age():
                self._close(buffer)
                if self.mapped + size <= self.budget:
                    return

    def _close(self, buffer: Buffer) -> None:
        self._idle[buffer.size].remove(buffer)
        self.mapped -= buffer.size
        os.close(buffer.descriptor)
        self.on_close(buffer.number)


class Arena(Memory):
    """One call's memory. It goes back when the last holder lets go: the handler, once the socket
    has drained; a decoding thread; and a worker, once it has answered or been reaped."""

    def __init__(self, shared: SharedMemory) -> None:
        self.max_body_bytes = shared.settings.max_body_bytes
        self.max_list_items = shared.settings.max_list_items
        self.charged = 0
        self.holders = 1
        self.buffers: list[Buffer] = []
        self._shared = shared
        self._spare: Array = _NOTHING

    def reserve(self, nbytes: int) -> None:
        self._shared.charge(self, nbytes)

    def allocate(self, nbytes: int) -> Array:
        """The bytes are another call's leftovers, so all of them must be written before use."""
        self._shared.charge(self, nbytes)
        room = self._spare
        if nbytes > room.size:
            room = self._shared.lend(self, nbytes).bytes
        rest = room[nbytes + -nbytes % ALIGNMENT :]
        if room is self._spare or rest.size > self._spare.size:
            self._spare = rest
        return room[:nbytes]

    def locate(self, array: Array) -> tuple[Buffer, int]:
        address = array.ctypes.data
        for buffer in self.buffers:
            if 0 <= address - buffer.address < buffer.size:
                return buffer, address - buffer.address
        raise LookupError("the array is not in this arena")

    def share(self, array: Array) -> Array:
        """`array` itself if it is in this arena, and otherwise a copy that is."""
        address = array.ctypes.data
        if not array.size or any(0 <= address - b.address < b.size for b in self.buffers):
            return array
        copy = self.allocate(array.nbytes).view(array.dtype).reshape(array.shape)
        copy[...] = array
        return copy

    def hold(self) -> None:
        self.holders += 1

    def release(self) -> None:
        self.holders -= 1
        if self.holders == 0:
            self._spare = _NOTHING
            self._shared.take_back(self)


_NOTHING = np.empty(0, np.uint8)
