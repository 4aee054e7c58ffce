"""An httpx transport that sends tensors from where they lie and reads replies into their place.

httpx's own transport copies a body several times in each direction, 64 KiB at a time, which takes
longer than the rest of a large call together.
"""

import contextlib
import http.client
from collections import deque
from collections.abc import Iterator

import httpx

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


class DirectTransport(httpx.BaseTransport):
    """Plain HTTP to one server."""

    def __init__(self) -> None:
        self._idle: deque[http.client.HTTPConnection] = deque()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        connection = self._connect(request.url, request.extensions["timeout"]["read"])
        try:
            connection.putrequest(request.method, request.url.raw_path.decode(), True, True)
            for name, value in request.headers.raw:
                connection.putheader(name, value)
            with contextlib.suppress(ConnectionError):  # a refusal may be waiting to be read
                connection.endheaders()
                for piece in request.stream:  # type: ignore[union-attr]
                    connection.send(piece)
            stream = DirectStream(connection, self._idle)
        except BaseException as error:
            connection.close()
            if isinstance(error, _ERRORS):
                raise httpx.ReadError(str(error)) from error
            raise
        headers = stream.reply.getheaders()
        return httpx.Response(
            stream.reply.status, headers=headers, stream=stream, extensions={"direct": stream}
        )

    def _connect(self, url: httpx.URL, timeout: float) -> http.client.HTTPConnection:
        with contextlib.suppress(IndexError):
            while not _is_open(connection := self._idle.pop()):
                connection.close()
            connection.sock.settimeout(timeout)
            return connection
        connection = http.client.HTTPConnection(url.host, url.port or 80, timeout)
        try:
            connection.connect()
        except OSError as error:
            raise httpx.ConnectError(str(error)) from error
        return connection

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


def _is_open(connection: http.client.HTTPConnection) -> bool:
    """An idle connection has something to read only once the server has closed it."""
    connection.sock.settimeout(0)
    try:
        connection.sock.recv(1)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
