"""Serve the application with uvicorn, and drain it on a signal."""

import asyncio
import contextlib
import signal
import socket
import ssl
import time
from collections.abc import Callable, Iterator, Sequence

import uvicorn

from opserve.http.app import create_app
from opserve.http.connection import Connection
from opserve.http.endpoint import Service
from opserve.http.tls import TlsConnection
from opserve.http.unread import UnreadReplies
from opserve.problems import StartError

# Longer than clients and load balancers keep an idle connection, so they are the ones to close.
KEEP_ALIVE_SECONDS = 75


class Server(uvicorn.Server):
    def __init__(self, service: Service, stop_signals: Sequence[signal.Signals]) -> None:
        settings = service.settings
        Connection.client_timeout = settings.client_timeout
        Connection.transfer_timeout = settings.transfer_timeout
        Connection.limit = settings.connection_limit
        Connection.unread = UnreadReplies(service.memory.budget // 8)
        config = uvicorn.Config(
            create_app(service),
            interface="asgi3",
            http=TlsConnection if settings.tls_cert else Connection,
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
        )
        try:
            config.load()
        except (ssl.SSLError, OSError) as error:
            raise StartError(f"--tls-cert and --tls-key did not load: {error}") from None
        if config.ssl:
            TlsConnection.context, config.ssl = config.ssl, None
        super().__init__(config)
        self._service = service
        self._stop_signals = stop_signals
        self._interruptions = 0
        self._give_up_at = float("inf")
        self._on_started: Callable[[], None] = lambda: None

    async def serve_on(self, listener: socket.socket, on_started: Callable[[], None]) -> None:
        self._on_started = on_started
        await self.serve([listener])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_started()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        for number in self._stop_signals:
            asyncio.get_running_loop().add_signal_handler(number, self._drain, number)
        yield

    def _drain(self, number: signal.Signals) -> None:
        """Wait for the calls in progress. A second SIGINT or SIGTERM stops the wait.

        The port stays open meanwhile, so that /readyz and new calls get a 503, not a reset.
        """
        self._interruptions += number != signal.SIGHUP  # a closing terminal sends several
        grace = 0 if self._interruptions > 1 else self._service.settings.shutdown_timeout
        self._service.is_draining = True
        self._give_up_at = min(self._give_up_at, time.monotonic() + grace)

    async def on_tick(self, counter: int) -> bool:
        is_drained = self._service.is_draining and not self._service.calls.used
        return await super().on_tick(counter) or is_drained or time.monotonic() > self._give_up_at
