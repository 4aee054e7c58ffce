"""A connection that speaks TLS, and counts against the limits from before its handshake."""

import asyncio
import ssl
from typing import ClassVar

import uvloop.loop

from opserve.http.connection import Connection


class TlsConnection(Connection):
    """The event loop's own TLS would hide a connection until its handshake had ended."""

    context: ClassVar[ssl.SSLContext]

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """This is called with the plain socket, and again once the handshake has succeeded."""
        if transport.get_extra_info("sslcontext"):
            super().connection_made(transport)
            return

        def forget_if_failed(handshake: asyncio.Future[None]) -> None:
            if handshake.exception() or self.transport is transport:
                self.connections.discard(self)
                self._spare.pop(self, None)

        handshake = self.loop.create_future()
        handshake.add_done_callback(forget_if_failed)
        tls = uvloop.loop.SSLProtocol(  # type: ignore[attr-defined]
            self.loop,
            self,
            self.context,
            handshake,
            server_side=True,
            ssl_handshake_timeout=self.client_timeout,
        )
        self.transport = transport
        transport.set_protocol(tls)
        tls.connection_made(transport)
        self._count_in()
