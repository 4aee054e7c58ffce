"""A TCP proxy to a test server, which can lose a request or its reply."""

import contextlib
import socket
import threading
from collections import deque


class Proxy:
    """Each entry of `faults` is used on one request: "lose request", "lose reply", or the bytes
    of a reply to send in the server's place."""

    def __init__(self, server):
        self.faults = deque()
        self.requests, self.connections = [], []
        self.on_fault = lambda: None
        self._upstream = ("127.0.0.1", server.port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self.connections.append(client)
                threading.Thread(target=self._relay, args=(client,), daemon=True).start()

    def _relay(self, client):
        with (
            contextlib.suppress(ConnectionResetError),
            client,
            socket.create_connection(self._upstream) as server,
        ):
            from_client, from_server = client.makefile("rb"), server.makefile("rb")
            while request := _read_message(from_client):
                self.requests.append(request)
                fault = self.faults.popleft() if self.faults else None
                reply = fault
                if fault in (None, "lose reply"):
                    server.sendall(request)
                    reply = _read_message(from_server)
                if isinstance(fault, str):
                    self.on_fault()
                    client.shutdown(socket.SHUT_RDWR)
                    return
                client.sendall(reply)
                if b"connection: close" in reply[:100]:
                    client.shutdown(socket.SHUT_RDWR)


def _read_message(stream):
    message, length = b"", 0
    while line := stream.readline():
        message += line
        if line.lower().startswith(b"content-length:"):
            length = int(line.partition(b":")[2])
        if line == b"\r\n":
            return message + stream.read(length)
    return b""
