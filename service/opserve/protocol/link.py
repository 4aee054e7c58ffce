"""The messages on the socket between a front end and a worker process that it started.

They are pickled, which is safe since both ends are this program: callers' values are in them only
as validated strings and numbers. An Order, its Run and a numbered Answer go as plain tuples, since
pickle spends more on naming a class than on all of a small call's message.
"""

import pickle
import struct
from typing import Any, NamedTuple

LENGTH = struct.Struct("<Q")
HEARTBEAT_SECONDS = 0.5
MAX_DESCRIPTORS = 250  # in one message; Linux allows 253
UNREAD_PARTS = 64  # a job that is this far ahead of its reader waits

Place = tuple[int, int, int, str]  # a buffer's number, the offset, the elements, the dtype


class Order(NamedTuple):
    """A job for the worker. Any `Part`s and one last answer come back under its number."""

    number: int
    team: str
    cost: float
    job: Any  # a `Run` is a plain tuple
    inputs: dict[str, Place]
    outputs: dict[str, Place]
    # Each (number, size), in the batches in which their descriptors come on a second socket.
    new_buffers: list[list[tuple[int, int]]]


class Stop(NamedTuple):
    """The caller of this order has given up."""

    number: int


class Part(NamedTuple):
    """A job's `Partial`, on its way to the front end."""

    number: int
    position: int  # among the job's parts, from 0
    value: Any


class PartsRead(NamedTuple):
    number: int
    total: int


class Forget(NamedTuple):
    buffer: int


class GpuCount(NamedTuple):
    gpus: int


class Failed(NamedTuple):
    reason: str


def frame(message: object) -> bytes:
    pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(pickled)) + pickled


class Unframer:
    """Turns a stream of bytes back into messages."""

    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, data: bytes | bytearray) -> list[Any]:
        if self._partial:
            self._partial += data
            data = self._partial
        messages, at, size = [], 0, len(data)
        while (start := at + LENGTH.size) <= size:
            if (end := start + LENGTH.unpack_from(data, at)[0]) > size:
                break
            messages.append(pickle.loads(data[start:end]))
            at = end
        if data is self._partial:
            del self._partial[:at]
        elif at < size:
            self._partial += data[at:]
        return messages
