"""Prometheus metrics. Every label comes from a fixed set, so callers cannot add series."""

import functools
from collections.abc import Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from opserve.http.exchange import Exchange
from opserve.memory import SharedMemory
from opserve.pool.base import Pool

_BUCKETS = [0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100]


class Metrics:
    def __init__(self, pool: Pool, memory: SharedMemory) -> None:
        self._pool = pool
        self._memory = memory
        self._registry = registry = CollectorRegistry()
        requests = Counter(
            "opserve_requests", "Requests that ended.", ["route", "op", "status"], registry=registry
        )
        seconds = Histogram(
            "opserve_request_seconds",
            "Time in each stage of the calls that reached a worker.",
            ["stage"],
            buckets=_BUCKETS,
            registry=registry,
        )
        moved = Counter("opserve_body_bytes", "Bytes of bodies.", ["direction"], registry=registry)
        self._requests = functools.cache(requests.labels)
        self._seconds = functools.cache(seconds.labels)
        self._bytes_in, self._bytes_out = moved.labels("in"), moved.labels("out")
        ProcessCollector(registry=registry)
        registry.register(self)

    def record(self, exchange: Exchange, route: str, seconds: float) -> None:
        self._requests(route, exchange.op, exchange.status).inc()
        self._bytes_in.inc(exchange.bytes_in)
        self._bytes_out.inc(exchange.bytes_out)
        if "compute" in exchange.stages:
            self._seconds("total").observe(seconds)
            for stage, duration in exchange.stages.items():
                self._seconds(stage).observe(duration)

    def collect(self) -> Iterator[Metric]:
        memory = self._memory
        yield GaugeMetricFamily("opserve_inflight_bytes", "Held by calls.", memory.inflight)
        yield GaugeMetricFamily("opserve_inflight_limit_bytes", "The most they may.", memory.budget)
        yield GaugeMetricFamily(
            "opserve_shared_memory_bytes", "Mapped, idle or not.", memory.mapped
        )
        labels = ["worker", "device"]
        restarts = CounterMetricFamily("opserve_worker_restarts", "Replacements.", labels=labels)
        gauges = [
            GaugeMetricFamily(f"opserve_{name}", text, labels=labels)
            for name, text in (
                ("worker_ready", "1 if the worker can take work."),
                ("queued_jobs", "Jobs that are waiting or running."),
                ("device_memory_bytes", "The device memory that the worker holds."),
                ("workspace_bytes", "Bytes of workspace tensors."),
                ("workspaces", "Workspaces."),
            )
        ]
        for worker in self._pool.workers:
            restarts.add_metric([worker.id, worker.device], worker.restarts)
            values = (worker.state == "ready", len(worker.queue) + len(worker.sent), *worker.usage)
            for gauge, value in zip(gauges, values, strict=True):
                gauge.add_metric([worker.id, worker.device], value)
        yield from (restarts, *gauges)

    def text(self) -> bytes:
        return generate_latest(self._registry)
