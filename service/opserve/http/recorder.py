"""Update metrics and log finished requests in batches, which takes a third of the time."""

import asyncio
import atexit
import logging
import time

from opserve import logs
from opserve.http.exchange import Exchange
from opserve.http.metrics import Metrics
from opserve.teams import Team

BATCH, BATCH_SECONDS = 32, 0.05
PROBES = {"/healthz", "/readyz", "/metrics", "/v2/health/live", "/v2/health/ready"}


class Recorder:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._ended: list[tuple[Exchange, float]] = []
        atexit.register(self.flush)

    def add(self, exchange: Exchange) -> None:
        if not self._ended:
            asyncio.get_running_loop().call_later(BATCH_SECONDS, self.flush)
        self._ended.append((exchange, time.perf_counter() - exchange.started))
        if len(self._ended) == BATCH:
            self.flush()

    def flush(self) -> None:
        ended, self._ended = self._ended, []
        for exchange, seconds in ended:
            route = exchange.route or getattr(exchange.scope.get("route"), "path", "other")
            self._metrics.record(exchange, route, seconds)
            if route not in PROBES or exchange.status != 200:
                _log(exchange, route, seconds)

    def metrics_text(self, team: Team) -> bytes:
        self.flush()
        return self._metrics.text(team)


def _log(exchange: Exchange, route: str, seconds: float) -> None:
    logs.log(
        logging.WARNING if exchange.status >= 500 else logging.INFO,
        "request",
        request_id=exchange.request_id,
        team=exchange.team.name or None,
        method=exchange.scope["method"],
        route=route,
        op=exchange.stored or exchange.op or None,
        status=exchange.status,
        code=exchange.code or None,
        ms=round(seconds * 1000, 3),
        bytes_in=exchange.bytes_in,
        bytes_out=exchange.bytes_out,
    )
