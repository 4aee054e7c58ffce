"""Choose the proxy that the environment names for a URL.

httpx would do this, but it sends loopback requests to the proxy, and fails on settings that it
cannot parse even where they do not apply.
"""

import contextlib
import ipaddress
import re
from urllib.request import getproxies, proxy_bypass

import httpx

_THIS_MACHINE = ("localhost", "127.0.0.0/8", "::1", "0.0.0.0", "::")


def proxy_for(url: httpx.URL) -> str | None:
    settings = getproxies()
    proxy = (settings.get(url.scheme) or settings.get("all") or "").strip()
    exempt = [*_THIS_MACHINE, *settings.get("no", "").replace(",", " ").split()]
    if not proxy or any(_covers(entry, url) for entry in exempt) or proxy_bypass(url.host):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _covers(entry: str, url: httpx.URL) -> bool:
    """Whether a NO_PROXY entry matches. It is `*`, an address, a network or a domain."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(url.host) in ipaddress.ip_network(entry, strict=False)
    domain = entry.lower().rpartition("://")[2].lstrip("*.").strip("/")
    hosts = url.host, url.netloc.decode()
    return entry == "*" or any(f".{host}".endswith(f".{domain}") for host in hosts)


def without_password(proxy: str) -> str:
    """A URL with its password hidden, for messages. The URL may be too malformed to parse."""
    return re.sub(r"://.*@", "://", proxy)
