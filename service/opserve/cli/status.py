"""Show a running service's workers, queues, stored ops and workspaces, each model's calls and
latency, and each team's use.

An admin's key shows every team's workspaces and private ops, and any other key its own.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families
from pydantic import ByteSize

from opserve.cli import remote
from opserve_client import Client
from opserve_client._clients import DEFAULT_URL
from opserve_client._protocol import Ask, read_json
from opserve_kernels.dtypes import Spec

Rows = Iterable[Sequence[object]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    remote.add_url_flag(parser, DEFAULT_URL)


def _get(client: Client, path: str) -> Any:
    return client._transport.run(client._session.send(Ask("GET", path)))


def _size(nbytes: float) -> str:
    return ByteSize(nbytes).human_readable(separator=" ")


def _cell(value: object) -> str:
    """A name must not move the terminal's cursor, or start a row of its own."""
    text = "-" if value is None or value == "" else str(value)
    return text if text.isprintable() else repr(text)


def table(headings: Sequence[str], rows: Rows) -> str:
    cells = [[_cell(value) for value in row] for row in rows]
    if not cells:
        return f"no {headings[0]}s"
    lines = [[heading.upper() for heading in headings], *cells]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _workers(workers: Iterable[Mapping[str, Any]]) -> str:
    fields = ("id", "device", "backend", "state", "restarts", "jobs", "workspaces")
    rows = []
    for worker in workers:
        quota = worker.get("max_workspace_bytes")
        held = quota and f"{_size(worker['workspace_bytes'])} of {_size(quota)}"
        rows.append([*map(worker.get, fields), held])
    return table(("worker", *fields[1:], "holding"), rows)


def _stored_ops(ops: Iterable[Mapping[str, Any]]) -> str:
    rows = []
    for op in ops:
        if "version" in op:
            nbytes = sum(Spec(w["dtype"], tuple(w["shape"])).nbytes for w in op["weights"].values())
            rows.append([op["name"], op["version"], _size(nbytes), "yes" if op["batch"] else "no"])
    return table(("stored op", "version", "weights", "batched"), rows)


def _workspaces(workspaces: Iterable[Mapping[str, Any]]) -> str:
    rows = []
    for each in workspaces:
        place = "lost" if each["lost"] else "disk" if each.get("on_disk") else each["device"]
        versions = each["version"], each.get("checkpoint_version")
        stored = f" ({_size(each['stored_bytes'])} stored)" if "stored_bytes" in each else ""
        rows.append([each["id"], each.get("team"), place, *versions, _size(each["bytes"]) + stored])
    return table(("workspace", "team", "device", "version", "checkpoint", "size"), rows)


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:.1f} ms"


def _models(metrics: Iterable[Metric]) -> str:
    """A row for each current version, and for each kept one that has been called."""
    uses: defaultdict[tuple[str, str], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for sample in (sample for family in metrics for sample in family.samples):
        name, labels = sample.name.removeprefix("opserve_model_"), sample.labels
        if name == "version":
            uses.setdefault((labels["op"], f"{sample.value:.0f}"), defaultdict(float))
        elif name != sample.name:
            uses[labels["op"], labels["version"]][labels.get("le", name)] += sample.value
    rows = []
    for (op, version), use in sorted(uses.items(), key=lambda u: (u[0][0], u[0][1].zfill(20))):
        calls, good, latency = int(use["calls_total"]), int(use["seconds_count"]), ["", ""]
        if good:
            bounds = (float(le) for le, n in use.items() if "_" not in le and n >= 0.95 * good)
            latency = [_milliseconds(use["seconds_sum"] / good), _milliseconds(min(bounds))]
        rows.append([op, version, calls, calls - good, *latency])
    return table(("model", "version", "calls", "failed", "mean", "95% within"), rows)


def _teams(metrics: Iterable[Metric]) -> str:
    teams: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for family in metrics:
        for sample in family.samples if family.name.startswith("opserve_team_") else ():
            teams[sample.labels["team"]][family.name.removeprefix("opserve_team_")] = sample.value
    rows = [
        [name, int(use["requests"]), f"{use['seconds']:.2f}", _size(use["workspace_bytes"])]
        for name, use in teams.items()
    ]
    return table(("team", "requests", "worker seconds", "holding"), rows)


def run(arguments: argparse.Namespace) -> int:
    with remote.connect(arguments.url) as client:
        metrics = list(text_string_to_metric_families(str(_get(client, "/metrics").body, "utf-8")))
        tables = [
            _workers(read_json(_get(client, "/workers"))["workers"]),
            _stored_ops(read_json(_get(client, "/ops"))["ops"]),
            _models(metrics),
            _workspaces(client.workspaces()),
            _teams(metrics),
        ]
    print("\n\n".join(tables))
    return 0
