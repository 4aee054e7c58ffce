"""The front end's shared memory, and the in-flight budget that it is lent under."""

import mmap
import os
import tempfile
import threading
import time
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import numpy as np

from opserve.problems import ProblemError, too_large
from opserve.settings import Settings
from opserve.worker.link import Place
from opserve_client.wire.message import Array, Memory
from opserve_kernels.dtypes import DTYPE_NAMES, address_of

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
        self.view = self.bytes.data
        self.address = address_of(self.bytes)


class Block(NamedTuple):
    """Some bytes of a buffer."""

    buffer: int  # its number
    offset: int
    view: memoryview


def _size_class(nbytes: int) -> int:
    """Eight classes to each doubling, so that a buffer is under an eighth too large."""
    if nbytes <= SMALLEST_BUFFER:
        return SMALLEST_BUFFER
    step = max(SMALLEST_BUFFER, 1 << nbytes.bit_length() - 4)
    return nbytes + -nbytes % step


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
        self._open: Buffer | None = None  # the buffer with the most room left, and how much
        self._room = -1

    def reserve(self, nbytes: int) -> None:
        self._shared.charge(self, nbytes)

    def take(self, nbytes: int) -> Block:
        """The bytes are another call's leftovers, so all of them must be written before use."""
        self._shared.charge(self, nbytes)
        buffer, room = self._open, self._room
        if buffer is None or nbytes > room:
            buffer = self._shared.lend(self, nbytes)
            room = buffer.size
        offset, left = buffer.size - room, room - nbytes - -nbytes % ALIGNMENT
        if buffer is self._open or left > self._room:
            self._open, self._room = buffer, left
        return Block(buffer.number, offset, buffer.view[offset : offset + nbytes])

    def allocate(self, nbytes: int) -> Array:
        return np.frombuffer(self.take(nbytes).view, np.uint8)

    def _locate(self, array: Array) -> Place | None:
        dtype, address = DTYPE_NAMES[array.dtype], address_of(array)
        if not array.size:
            return 0, 0, 0, dtype
        for buffer in self.buffers:
            if 0 <= address - buffer.address < buffer.size:
                return buffer.number, address - buffer.address, array.size, dtype
        return None

    def share(self, array: Array) -> Place:
        """Where a worker finds `array`, or a copy of it if it lies outside this arena."""
        if place := self._locate(array):
            return place
        buffer, offset, view = self.take(array.nbytes)
        np.ndarray(array.shape, array.dtype, view)[...] = array
        return buffer, offset, array.size, DTYPE_NAMES[array.dtype]

    def hold(self) -> None:
        self.holders += 1

    def release(self) -> None:
        self.holders -= 1
        if self.holders == 0:
            self._open = None
            self._shared.take_back(self)
