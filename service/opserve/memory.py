"""The front end's shared memory, and the budget that limits how much calls may hold."""

import bisect
import mmap
import os
import tempfile
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from itertools import count
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from opserve.problems import ProblemError, too_large
from opserve.protocol.link import Place
from opserve.quota import Quota
from opserve.settings import Settings
from opserve_client.wire.message import Array, Memory
from opserve_kernels.dtypes import DTYPE_NAMES, address_of

ALIGNMENT = 64
SMALLEST_BUFFER = 1 << 16
IDLE_SECONDS = 30
MAX_IDLE_BUFFERS = 256
# The last part of the budget is reserved for calls up to this size.
SMALL_CALL = 1 << 20
# These limit a request's JSON values, apart from its tensors' numbers. No node needs this many.
VALUES_PER_NODE, LEAST_FIELD_VALUES = 32, 1 << 21
# A call's first buffers fit its tensors, so that the next call like it can use them again.
_FITTED_BUFFERS = 8
_ADDRESS = attrgetter("address")


class Buffer:
    """A shared memory buffer. It is anonymous, so it needs no room in /dev/shm and cannot leak."""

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
    """Round a size up. There are eight classes per doubling, so under an eighth is wasted."""
    if nbytes <= SMALLEST_BUFFER:
        return SMALLEST_BUFFER
    step = max(SMALLEST_BUFFER, 1 << nbytes.bit_length() - 4)
    return nbytes + -nbytes % step


class SharedMemory:
    """A pool of buffers. They are reused, because a page fault costs more than most kernels."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.budget = settings.inflight_bytes
        self.max_field_values = max(LEAST_FIELD_VALUES, VALUES_PER_NODE * settings.max_nodes)
        self.mapped = 0
        self.on_close: Callable[[int], object] = lambda number: None  # called from any thread
        self.headroom = min(self.budget // 16, 64 << 20)
        self.call_limit = self.budget - self.headroom
        self._bytes = Quota(self.budget, self.headroom // 2)
        self._lent = Quota(settings.buffer_limit, settings.buffer_limit // 16)
        self._idle: OrderedDict[Buffer, None] = OrderedDict()  # the longest idle first
        self._idle_by_size: defaultdict[int, dict[Buffer, None]] = defaultdict(dict)
        self._numbers = count()
        self._lock = threading.RLock()

    @property
    def inflight(self) -> int:
        return self._bytes.used

    def charge(self, lease: "Lease", nbytes: int) -> None:
        with self._lock:
            if lease.holders == 0:
                raise ProblemError("deadline_exceeded", "the call has ended")
            if nbytes > 0:
                self._check_room(lease, nbytes)
            lease.charged += nbytes
            self._bytes.add(lease.owner, nbytes)

    def _check_room(self, lease: "Lease", nbytes: int) -> None:
        own, for_large_calls = lease.charged + nbytes, self.call_limit
        if own > for_large_calls:
            raise too_large(
                "memory", for_large_calls, "bytes for one call", "max-inflight-bytes", own
            )
        is_crowded_out = own > SMALL_CALL and self.inflight + nbytes > for_large_calls
        if is_crowded_out or nbytes > self._bytes.room_for(lease.owner):
            others = self.inflight - lease.charged
            raise ProblemError(
                "overloaded",
                f"other calls hold {others} of the {self.budget} bytes that may be in "
                f"flight (--max-inflight-bytes), and this one needs {own}; try again shortly",
            )

    def lend(self, lease: "Lease", nbytes: int) -> Buffer:
        size = _size_class(nbytes)
        with self._lock:
            if not self._lent.room_for(lease.owner):
                raise ProblemError(
                    "overloaded",
                    f"calls hold {self._lent.used} shared buffers, which is all that the limit on "
                    "open files (ulimit -n) allows them; try again shortly",
                )
            if idle := self._idle_by_size.get(size):
                buffer, _ = idle.popitem()
                del self._idle[buffer]
            else:
                buffer = self._new_buffer(size)
            self._lent.add(lease.owner, 1)
            bisect.insort(lease.buffers, buffer, key=_ADDRESS)
            return buffer

    def _new_buffer(self, size: int) -> Buffer:
        while self._idle and (
            self.mapped + size > self.budget
            or self._lent.used + len(self._idle) >= self._lent.limit
        ):
            self._close_longest_idle()
        try:
            buffer = Buffer(next(self._numbers), size)
        except OSError as error:
            detail = f"the service could not get {size} bytes of memory: {error.strerror}"
            raise ProblemError("out_of_memory", detail) from None
        self.mapped += size
        return buffer

    def take_back(self, lease: "Lease") -> None:
        now = time.monotonic()
        with self._lock:
            self._bytes.add(lease.owner, -lease.charged)
            self._lent.add(lease.owner, -len(lease.buffers))
            for buffer in lease.buffers:
                buffer.idle_since = now
                if lease.is_recycled:
                    self._idle[buffer] = self._idle_by_size[buffer.size][buffer] = None
                else:
                    self._close(buffer)
            lease.buffers = []
            while len(self._idle) > MAX_IDLE_BUFFERS:
                self._close_longest_idle()

    def close_unused(self) -> bool:
        """Close the buffers that are idle too long. Returns whether the last one was closed."""
        with self._lock:
            cutoff, had_some = time.monotonic() - IDLE_SECONDS, bool(self._idle)
            while self._idle and next(iter(self._idle)).idle_since < cutoff:
                self._close_longest_idle()
            return had_some and not self._idle

    def _close_longest_idle(self) -> None:
        buffer, _ = self._idle.popitem(last=False)
        del self._idle_by_size[buffer.size][buffer]
        self._close(buffer)

    def _close(self, buffer: Buffer) -> None:
        self.mapped -= buffer.size
        os.close(buffer.descriptor)
        self.on_close(buffer.number)


class Lease(Memory):
    """One call's memory, which is reference counted.

    The handler holds it until the reply has been sent, a decoding thread until it ends, and a
    worker until it has answered or died. Then its buffers return to the pool.
    """

    is_recycled = True  # whether its buffers are kept for later calls
    _on_release: tuple[Callable[[], None], ...] = ()

    def __init__(self, shared: SharedMemory, owner: str = "") -> None:
        self.owner = owner  # stands for the API key
        self.max_body_bytes = shared.settings.max_body_bytes
        self.max_list_items = shared.settings.max_list_items
        self.max_field_values = shared.max_field_values
        self.charged = 0
        self.holders = 1
        self.buffers: list[Buffer] = []  # in the order of their addresses
        self._shared = shared
        self._open: Buffer | None = None  # the buffer with the most room left, and how much
        self._room = -1

    @property
    def limit(self) -> int:
        return self._shared.call_limit

    def reserve(self, nbytes: int) -> None:
        self._shared.charge(self, nbytes)

    def take(self, nbytes: int) -> Block:
        """Allocate a block. It holds an earlier call's data, so write every byte before use."""
        self._shared.charge(self, nbytes)
        buffer, room = self._open, self._room
        if buffer is None or nbytes > room:
            buffer = self._shared.lend(self, self._next_buffer_size(nbytes))
            room = buffer.size
        offset, left = buffer.size - room, room - nbytes - -nbytes % ALIGNMENT
        if buffer is self._open or left > self._room:
            self._open, self._room = buffer, left
        return Block(buffer.number, offset, buffer.view[offset : offset + nbytes])

    def _next_buffer_size(self, nbytes: int) -> int:
        """Buffers double in size and are shared by tensors, since each uses file descriptors."""
        if len(self.buffers) < _FITTED_BUFFERS:
            return nbytes
        doubled = min(self.charged, self._shared.headroom)
        return doubled if 4 * nbytes <= doubled else nbytes

    def allocate(self, nbytes: int) -> Array:
        return np.frombuffer(self.take(nbytes).view, np.uint8)

    def _locate(self, array: Array) -> Place | None:
        dtype, address = DTYPE_NAMES[array.dtype], address_of(array)
        if not array.size:
            return 0, 0, 0, dtype
        if following := bisect.bisect(self.buffers, address, key=_ADDRESS):
            buffer = self.buffers[following - 1]
            if address - buffer.address < buffer.size:
                return buffer.number, address - buffer.address, array.size, dtype
        return None

    def share(self, array: Array) -> Place:
        """The location of `array` for a worker. It is copied into this lease if it lies outside."""
        if place := self._locate(array):
            return place
        buffer, offset, view = self.take(array.nbytes)
        np.ndarray(array.shape, array.dtype, view)[...] = array
        return buffer, offset, array.size, DTYPE_NAMES[array.dtype]

    def on_release(self, callback: Callable[[], None]) -> None:
        self._on_release += (callback,)

    def hold(self) -> None:
        self.holders += 1

    def release(self) -> None:
        self.holders -= 1
        if self.holders == 0:
            self._open = None
            self._shared.take_back(self)
            for callback in self._on_release:
                callback()
