"""A raw-socket HTTP client that replays one encoded request, and so costs every server the same."""

import contextlib
import mmap
import re
import selectors
import socket
import statistics
import struct
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

_LENGTH = re.compile(rb"\ncontent-length: *(\d+)", re.IGNORECASE)


def http_request(path: str, headers: Mapping[str, object], body: bytes) -> bytes:
    fields = {"host": "127.0.0.1", **headers, "content-length": len(body)}
    lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items())]
    return "\r\n".join([*lines, "", ""]).encode() + body


def page_aligned(nbytes: int) -> memoryview:
    """On AMD, the kernel copies at half speed to or from where malloc puts a large block."""
    return memoryview(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE))


class Connection:
    def __init__(self, port: int, request: bytes, reply_bytes: int = 0) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The kernel's own timeout, since Python's would add a poll to every read.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 60, 0))
        self.started = 0.0
        self._request = page_aligned(len(request))
        self._request[:] = request
        self._memory = page_aligned(2 * len(request) + reply_bytes + 4096)
        self._sent = self._filled = self._body_start = self._end = 0

    @property
    def body(self) -> memoryview:
        return self._memory[self._body_start : self._end]

    def begin(self) -> None:
        self._sent = self._filled = self._end = 0
        self.started = time.perf_counter()

    def send(self) -> bool:
        """Whether the whole request has gone."""
        with contextlib.suppress(BlockingIOError):
            self._sent += self.socket.send(self._request[self._sent :])
        return self._sent == len(self._request)

    def receive(self) -> bool:
        """Whether the whole reply has come."""
        if not (count := self.socket.recv_into(self._memory[self._filled :])):
            raise ConnectionError("the server hung up")
        self._filled += count
        if not self._end:
            head, blank, _ = bytes(self._memory[: min(self._filled, 1024)]).partition(b"\r\n\r\n")
            if not blank:
                return False
            if not head.startswith((b"HTTP/1.1 200", b"POST")) or not (
                length := _LENGTH.search(head)
            ):
                raise ConnectionError(head.decode())
            self._body_start = len(head) + 4
            self._end = self._body_start + int(length[1])
        return self._filled == self._end

    def call(self) -> float:
        self.begin()
        while not self.send():
            pass
        while not self.receive():
            pass
        return time.perf_counter() - self.started


class Timing(NamedTuple):
    latencies: list[float]
    rate: float

    @property
    def median(self) -> float:
        return statistics.median(self.latencies)


def repeat(call: Callable[[], object], seconds: float) -> Timing:
    """One call at a time. The first only warms up."""
    call()
    latencies: list[float] = []
    began = now = time.perf_counter()
    while now - began < seconds or len(latencies) < 3:
        call()
        latencies.append(time.perf_counter() - now)
        now += latencies[-1]
    return Timing(latencies, len(latencies) / (now - began))


def drive(connections: list[Connection], seconds: float) -> Timing:
    """Keep one call in flight on each connection."""
    if len(connections) == 1:
        return repeat(connections[0].call, seconds)
    latencies = []
    began = time.perf_counter()
    with selectors.DefaultSelector() as selector:

        def send(connection: Connection) -> None:
            wanted = selectors.EVENT_READ if connection.send() else selectors.EVENT_WRITE
            selector.modify(connection.socket, wanted, connection)

        for connection in connections:
            connection.socket.setblocking(False)
            selector.register(connection.socket, selectors.EVENT_READ, connection)
            connection.begin()
            send(connection)
        while selector.get_map():
            if not (events := selector.select(120)):
                raise TimeoutError("the server stopped answering")
            for key, _ in events:
                connection = key.data
                if key.events == selectors.EVENT_WRITE:
                    send(connection)
                elif connection.receive():
                    latencies.append(time.perf_counter() - connection.started)
                    if time.perf_counter() - began < seconds:
                        connection.begin()
                        send(connection)
                    else:
                        selector.unregister(connection.socket)
    return Timing(latencies, len(latencies) / (time.perf_counter() - began))
