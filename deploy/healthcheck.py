"""The image's health check: succeed if this container's server answers /readyz with 200.

It runs every few seconds, so it loads only the standard library.
"""

import argparse
import os
import ssl
import sys
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path

TIMEOUT_SECONDS = 4


def connect(command: list[str]) -> HTTPConnection:
    """Read the address as the server does: its flags first, then the environment."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--host", default=os.environ.get("OPSERVE_HOST") or "127.0.0.1")
    parser.add_argument("--port", default=os.environ.get("OPSERVE_PORT") or "8000", type=int)
    parser.add_argument("--tls-cert", default=os.environ.get("OPSERVE_TLS_CERT"))
    server, _ = parser.parse_known_args(
        command[command.index("serve") :] if "serve" in command else []
    )
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(server.host, server.host)
    if not server.tls_cert:
        return HTTPConnection(host, server.port, timeout=TIMEOUT_SECONDS)
    # The certificate names the public host, not this address, and nothing secret is sent.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return HTTPSConnection(host, server.port, timeout=TIMEOUT_SECONDS, context=context)


def main() -> str | None:
    # Process 1 is the server, or an init whose own command line ends with the server's.
    connection = connect(Path("/proc/1/cmdline").read_text().replace("\0", " ").split())
    try:
        connection.request("GET", "/readyz")
        reply = connection.getresponse()
    except (OSError, HTTPException) as error:
        return f"{connection.host} port {connection.port}: {error}"
    return None if reply.status == 200 else reply.read().decode()


if __name__ == "__main__":
    sys.exit(main())
