"""Prometheus metrics. Every label comes from a bounded set, so the series are bounded too."""

import functools
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from opserve.http.exchange import Exchange
from opserve.memory import SharedMemory
from opserve.pool.base import Pool
from opserve.teams import Teams
from opserve.workspaces.ids import owner_tag

_BUCKETS = [0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0]
_MOST_OP_LABELS = 1024  # since ops can be stored and deleted without end


class _Durations:
    """Histograms of durations. The library's are too slow, since each call updates six."""

    def __init__(self) -> None:
        self.counts = [0] * (len(_BUCKETS) + 1)
        self.total = 0.0
        self.created = time.time()


class Metrics:
    def __init__(self, pool: Pool, memory: SharedMemory, teams: Teams) -> None:
        self._teams = teams
        self._team_requests: defaultdict[str, int] = defaultdict(int)
        self._batched_calls = 0
        self._pool = pool
        self._memory = memory
        self._registry = registry = CollectorRegistry()
        requests = Counter(
            "opserve_requests", "Requests that ended.", ["route", "op", "status"], registry=registry
        )
        moved = Counter("opserve_body_bytes", "Bytes of bodies.", ["direction"], registry=registry)
        self._requests = functools.cache(requests.labels)
        self._op_labels = {""}
        self._stages: defaultdict[str, _Durations] = defaultdict(_Durations)
        self._bytes_in, self._bytes_out = moved.labels("in"), moved.labels("out")
        ProcessCollector(registry=registry)
        registry.register(self)

    def record(self, exchange: Exchange, route: str, seconds: float) -> None:
        if len(self._op_labels) < _MOST_OP_LABELS:
            self._op_labels.add(exchange.op)
        op = exchange.op if exchange.op in self._op_labels else "(other)"
        self._requests(route, op, exchange.status).inc()
        self._team_requests[exchange.team.name] += 1
        self._batched_calls += exchange.batch > 1
        self._bytes_in.inc(exchange.bytes_in)
        self._bytes_out.inc(exchange.bytes_out)
        if "compute" in exchange.stages:
            for stage, duration in (("total", seconds), *exchange.stages.items()):
                durations = self._stages[stage]
                durations.counts[bisect_left(_BUCKETS, duration)] += 1
                durations.total += duration

    def _histogram(self) -> Metric:
        name, text = (
            "opserve_request_seconds",
            "Time in each stage of the calls that reached a worker.",
        )
        family = HistogramMetricFamily(name, text, labels=["stage"])
        bounds = [*map(str, _BUCKETS), "+Inf"]
        for stage, durations in self._stages.items():
            buckets = zip(bounds, accumulate(durations.counts), strict=True)
            family.add_metric([stage], list(buckets), durations.total)
            family.add_sample(f"{name}_created", {"stage": stage}, durations.created)
        return family

    def _team_metrics(self) -> Iterator[Metric]:
        """Metrics by team. A removed team keeps its counters, and its bytes go under (former)."""
        pool, teams, labels = self._pool, self._teams.all(), ["team"]
        names = {owner_tag(team.owner, pool.secret): team.name for team in teams}
        held = dict.fromkeys(names.values(), 0)
        for worker in pool.workers:
            for tag, (_, nbytes) in worker.usage.by_owner.items():
                name = names.get(tag, "(former)")
                held[name] = held.get(name, 0) + nbytes
        requests = CounterMetricFamily("opserve_team_requests", "That ended.", labels=labels)
        seconds = CounterMetricFamily("opserve_team_seconds", "Of workers' time.", labels=labels)
        sizes = GaugeMetricFamily("opserve_team_workspace_bytes", "Of tensors.", labels=labels)
        for name in dict.fromkeys([*names.values(), *filter(None, self._team_requests)]):
            requests.add_metric([name], self._team_requests.get(name, 0))
            seconds.add_metric([name], pool.team_seconds.get(name, 0))
        for name, nbytes in held.items():
            sizes.add_metric([name], nbytes)
        yield from (requests, seconds, sizes)

    def collect(self) -> Iterator[Metric]:
        yield self._histogram()
        yield from self._team_metrics()
        yield CounterMetricFamily("opserve_batched_calls", "Run in a batch.", self._batched_calls)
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
            usage, jobs = worker.usage, worker.jobs
            held = usage.device_bytes, usage.workspace_bytes
            values = (worker.state == "ready", jobs, *held, usage.workspaces)
            for gauge, value in zip(gauges, values, strict=True):
                gauge.add_metric([worker.id, worker.device], value)
        yield from (restarts, *gauges)

    def text(self) -> bytes:
        return generate_latest(self._registry)
