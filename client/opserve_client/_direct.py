"""Plain HTTP that sends tensors from where they lie, and reads replies into their place.

httpx's own transport copies a body several times in each direction, 64 KiB at a time, which takes
longer than the rest of a large call together. It still serves TLS, proxies and asyncio.
"""

import contextlib
import http.client
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping

import httpx

from opserve_client._protocol import Request

_ERRORS = (OSError, http.client.HTTPException)


class DirectStream(httpx.SyncByteStream):
    def __init__(
        self,
        connection: http.client.HTTPConnection,
        idle: deque[http.client.HTTPConnection],
    ) -> None:
        self.reply = connection.getresponse()
        self._connection = connection
        self._idle = idle

    def read_into(self, target: memoryview) -> int:
        """0 at the end of the body."""
        try:
            return self.reply.readinto(target)
        except _ERRORS as error:
            raise httpx.ReadError(str(error)) from error

    def __iter__(self) -> Iterator[bytes]:
        piece = memoryview(bytearray(1 << 16))
        while count := self.read_into(piece):
            yield bytes(piece[:count])

    def close(self) -> None:
        is_reusable = self.reply.length == 0 and not self.reply.will_close
        self.reply.close()
        if is_reusable:
            self._idle.append(self._connection)
        else:
            self._connection.close()


class DirectTransport:
    def __init__(self, url: httpx.URL, headers: Mapping[str, str]) -> None:
        self._address = url.host, url.port or 80
        self._prefix = url.raw_path.decode().rstrip("/")
        self._headers = {"host": url.netloc.decode(), **headers}
        self._idle: deque[http.client.HTTPConnection] = deque()
        self._pid = os.getpid()

    def send(self, request: Request, content: bytes | Iterable[bytes] | None) -> httpx.Response:
        connection = self._connect(request.timeout)
        try:
            headers = {**self._headers, **request.headers}
            with contextlib.suppress(ConnectionError):  # a refusal may be waiting to be read
                connection.request(request.method, self._prefix + request.target, content, headers)
            stream = DirectStream(connection, self._idle)
        except BaseException as error:
            connection.close()
            if isinstance(error, _ERRORS):
                raise httpx.ReadError(str(error)) from error
            raise
        return httpx.Response(
            stream.reply.status,
            headers=stream.reply.getheaders(),
            stream=stream,
            extensions={"direct": stream},
        )

    def _connect(self, timeout: float) -> http.client.HTTPConnection:
        if self._pid != os.getpid():  # after a fork, they would read each other's replies
            self.close()
            self._pid = os.getpid()
        with contextlib.suppress(IndexError):
            while not _is_open(connection := self._idle.pop()):
                connection.close()
            connection.sock.settimeout(timeout)
            return connection
        connection = http.client.HTTPConnection(*self._address, timeout)
        try:
            connection.connect()
        except OSError as error:
            raise httpx.ConnectError(str(error)) from error
        return connection

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    __del__ = close


def _is_open(connection: http.client.HTTPConnection) -> bool:
    """An idle connection has something to read only once the server has closed it."""
    connection.sock.settimeout(0)
    try:
        connection.sock.recv(1)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
