"""Access control: API keys, and the check that blocks requests from other sites' web pages."""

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


def _is_open(path: str) -> bool:
    return (path in _OPEN_PATHS or path.startswith(_OPEN_FOLDERS)) and not _WEIGHTS.match(path)


def allowed_origins(settings: Settings) -> list[str]:
    return [origin.lower().rstrip("/") for origin in settings.allow_origins]


class Guards:
    def __init__(self, settings: Settings, teams: Teams) -> None:
        self._teams = teams
        self._origins = set(allowed_origins(settings))
        self._is_loopback = is_loopback(settings.host)

    def check_origin(self, exchange: Exchange) -> None:
        if b"origin" not in exchange.headers:
            return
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
