"""The metrics that name an op. A team reads only those of the ops that it may call."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from opserve.http.durations import Durations
from opserve.http.exchange import Exchange
from opserve.store.records import may_change_any_op
from opserve.store.snapshot import Snapshot
from opserve.store.store import Store
from opserve.teams import NO_TEAM, Team

MOST_OP_LABELS = 1024  # since ops can be stored and deleted without end
_CALL_ROUTES = ("/ops/{name}", "/infer")  # their endings


class _Subject(NamedTuple):
    """What a request was for. Another team may later store an op of the same name."""

    op: str
    maker: str | None  # a stored op's seal, which lasts until it is deleted


_OTHER = _Subject("(other)", None)
_DELETED = ""  # in place of a seal


class _Calls:
    def __init__(self) -> None:
        self.by_status: Counter[int] = Counter()
        self.durations = Durations()


class OpMetrics:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._requests: defaultdict[_Subject, Counter[tuple[str, int]]] = defaultdict(Counter)
        self._calls: dict[str, _Calls] = {}  # by label, such as m@3 or m_grad@3
        self._tidied_at = b""  # the store's stamp

    def record(self, exchange: Exchange, route: str, seconds: float) -> None:
        subject = self._subject(exchange.op, exchange.team)
        if subject not in self._requests and not self._make_room():
            subject = _OTHER
        self._requests[subject][route, exchange.status] += 1
        label = exchange.stored
        if label and exchange.scope["method"] == "POST" and route.endswith(_CALL_ROUTES):
            if (calls := self._calls.get(label)) is None:
                kept = _labels(self._store.view(NO_TEAM))
                self._calls = {each: self._calls[each] for each in kept if each in self._calls}
                calls = self._calls[label] = _Calls()
            calls.by_status[exchange.status] += 1
            if exchange.status == 200:
                calls.durations.add(seconds)

    def _subject(self, op: str, team: Team) -> _Subject:
        if not op or op in self._store.builtin.ops:
            return _Subject(op, None)
        current = self._store.view(team).current
        record = current.get(op) or current.get(op.removesuffix("_grad"))
        return _Subject(op, record.maker if record else _DELETED)

    def _make_room(self) -> bool:
        """Deleted ops give up their labels, so one team's churn costs no other team its own."""
        if len(self._requests) >= MOST_OP_LABELS and self._tidied_at != self._store.contents.stamp:
            self._tidied_at = self._store.contents.stamp
            for subject in self._requests.keys() - {_OTHER}:
                if not self._is_current(subject, NO_TEAM):
                    self._requests[_OTHER].update(self._requests.pop(subject))
        return len(self._requests) < MOST_OP_LABELS

    def _is_current(self, subject: _Subject, team: Team) -> bool:
        return subject.maker != _DELETED and self._subject(subject.op, team) == subject

    def families(self, team: Team) -> Iterator[Metric]:
        seen: defaultdict[str, Counter[tuple[str, int]]] = defaultdict(Counter)
        for subject, counts in self._requests.items():
            may_see = may_change_any_op(team) or self._is_current(subject, team)
            seen[subject.op if may_see else _OTHER.op].update(counts)
        labels = ["route", "op", "status"]
        requests = CounterMetricFamily("opserve_requests", "Requests that ended.", labels=labels)
        for op, counts in seen.items():
            for (route, status), count in counts.items():
                requests.add_metric([route, op, str(status)], count)
        yield requests
        yield from self._model_families(self._store.view(team))

    def _model_families(self, view: Snapshot) -> Iterator[Metric]:
        labels = ["op", "version"]
        versions = GaugeMetricFamily("opserve_model_version", "The current one.", labels=["op"])
        calls = CounterMetricFamily(
            "opserve_model_calls", "That ended.", labels=[*labels, "status"]
        )
        seconds = HistogramMetricFamily("opserve_model_seconds", "Of a 200.", labels=labels)
        for name, record in view.current.items():
            if name in view.versions:
                versions.add_metric([name], record.version)
        for label in filter(self._calls.__contains__, _labels(view)):
            op, _, version = label.partition("@")
            for status, count in self._calls[label].by_status.items():
                calls.add_metric([op, version, str(status)], count)
            self._calls[label].durations.write_to(seconds, {"op": op, "version": version})
        yield from (versions, calls, seconds)


def _labels(view: Snapshot) -> list[str]:
    """Those of the kept versions and their gradients."""
    names = (name for key in view.versions for name in (key, f"{key}_grad"))
    return list(dict.fromkeys(filter(None, map(view.label, names))))
