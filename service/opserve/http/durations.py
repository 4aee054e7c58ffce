"""A histogram of durations. Prometheus's own is too slow, since each call updates six or more."""

import time
from bisect import bisect_left
from collections.abc import Mapping
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily

_BUCKETS = [0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0]
_BOUNDS = [*map(str, _BUCKETS), "+Inf"]


class Durations:
    def __init__(self) -> None:
        self._counts = [0] * len(_BOUNDS)
        self._total = 0.0
        self._created = time.time()

    def add(self, seconds: float) -> None:
        self._counts[bisect_left(_BUCKETS, seconds)] += 1
        self._total += seconds

    def write_to(self, family: HistogramMetricFamily, labels: Mapping[str, str]) -> None:
        buckets = list(zip(_BOUNDS, accumulate(self._counts), strict=True))
        family.add_metric(list(labels.values()), buckets, self._total)
        family.add_sample(f"{family.name}_created", dict(labels), self._created)
