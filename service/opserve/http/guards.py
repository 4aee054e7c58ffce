"""Access control: API keys, and the checks that block requests from other sites' web pages."""

import fnmatch
import functools
import ipaddress
import re
from urllib.parse import urlsplit

from opserve.http.exchange import Exchange
from opserve.problems import ProblemError
from opserve.settings import Settings, is_loopback
from opserve.teams import NO_TEAM, Team, Teams
from opserve_kernels.errors import quote

DOCS_ASSETS = "/docs-assets"
_OPEN_PATHS = {"/", "/docs", "/openapi.json", "/healthz", "/readyz", "/ops"}
_OPEN_FOLDERS = ("/ops/", "/v2/health/", f"{DOCS_ASSETS}/")
_WEIGHTS = re.compile("/ops/[^/]+/weights")
_PORT = re.compile(r":\d*$")


def _is_open(path: str) -> bool:
    return (path in _OPEN_PATHS or path.startswith(_OPEN_FOLDERS)) and not _WEIGHTS.match(path)


def allowed_origins(settings: Settings) -> list[str]:
    return [origin.lower().rstrip("/") for origin in settings.allow_origins]


def _name_in(host: str) -> str:
    return _PORT.sub("", host.lower())


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return False
    return True


class Guards:
    def __init__(self, settings: Settings, teams: Teams) -> None:
        self._teams = teams
        self._origins = set(allowed_origins(settings))
        self._is_loopback = is_loopback(settings.host)
        self._needs_keys = settings.needs_keys
        names = ["localhost", "*.localhost", settings.host, *settings.allow_hosts]
        self._names = [_name_in(name).removesuffix(".") for name in names]
        self._is_own_host = functools.lru_cache(maxsize=16)(self._judge_host)

    def check_site(self, exchange: Exchange) -> None:
        if b"origin" in exchange.headers:
            self._check_origin(exchange)
        if not self._needs_keys and not self._is_own_host(host := exchange.header(b"host")):
            raise ProblemError(
                "forbidden",
                "Host: with keys off, expected an IP address, a name with no dot, *.localhost or "
                f"one in --allow-hosts, got {quote(host)}",
            )

    def _judge_host(self, host: str) -> bool:
        """A page can point its own site's name at this machine, and its GETs have no Origin."""
        name = _name_in(host)
        if "." not in name or _is_address(name):
            return True
        return any(fnmatch.fnmatchcase(name.removesuffix("."), own) for own in self._names)

    def _check_origin(self, exchange: Exchange) -> None:
        origin = exchange.header(b"origin").lower()
        if not (self._origins & {"*", origin} or self._is_own_site(origin, exchange)):
            raise ProblemError(
                "forbidden_origin",
                f"Origin: expected this site or one in --allow-origins, got {quote(origin)}",
            )

    def _is_own_site(self, origin: str, exchange: Exchange) -> bool:
        try:
            site = urlsplit(origin)
        except ValueError:
            return False
        if self._is_loopback:  # do not trust Host: any name can be pointed at 127.0.0.1
            return is_loopback(site.hostname or "")
        return bool(site.netloc) and site.netloc == exchange.header(b"host").lower()

    def identify(self, exchange: Exchange) -> Team:
        """The caller's team. It is NO_TEAM if the route needs no key and no valid one was sent."""
        if not self._teams.by_digest:
            return NO_TEAM
        method, path = exchange.scope["method"], exchange.scope["path"]
        scheme, _, key = exchange.headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer" or (team := self._teams.find(key.strip())) is None:
            if method in ("GET", "HEAD") and _is_open(path):
                return NO_TEAM
            got = "a key that is not known" if scheme.lower() == b"bearer" else "none"
            raise ProblemError(
                "unauthorized",
                f"Authorization: expected Bearer and an API key, got {got}",
                headers={"WWW-Authenticate": "Bearer"},
            )
        return team
