"""Each model's version, calls and latency, in /metrics and `opserve status`, for who may see it."""

import re
import sys
import time
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from opserve.cli.main import main
from tests.stored.support import stamped_graph
from tests.support.server import Server

KEYS = '[red]\nkey = "red"\n[blue]\nkey = "blue"\n[operations]\nkey = "admin"\nadmin = true'
CALL = {"inputs": {"x": 1}}


@pytest.fixture(scope="module")
def teams(tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitoring")
    (folder / "keys.toml").write_text(KEYS)
    with Server("--keys-file", folder / "keys.toml", "--keep-versions", 2) as server:
        clients = {
            key: httpx.Client(
                base_url=server.url, headers={"authorization": f"Bearer {key}"}, timeout=90
            )
            for key in ("red", "blue", "admin")
        }
        yield SimpleNamespace(url=server.url, **clients)
        for client in clients.values():
            client.close()


def put(client, name, **options):
    return client.put(f"/ops/{name}", json=stamped_graph(1), params=options).json()["version"]


def samples(client, name, op):
    """A metric's values for one op, by the rest of their labels."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        tuple(
            value for label, value in sorted(sample.labels.items()) if label != "op"
        ): sample.value
        for family in families
        for sample in family.samples
        if sample.name == f"opserve_{name}" and sample.labels["op"] == op
    }


@pytest.fixture
def status(teams, capsys, monkeypatch):
    def lines(key):
        monkeypatch.setenv("OPSERVE_API_KEY", key)
        assert main(["status", "--url", teams.url]) == 0
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return lines


def test_calls_and_latency_are_shown_for_each_kept_version(teams, status):
    red, started = teams.red, time.perf_counter()
    put(red, "idle")
    for calls in (2, 5):  # the later ones repeat a prepared call
        put(red, "m")
        for _ in range(calls):
            red.post("/ops/m", json=CALL).raise_for_status()
    tensor = {"name": "x", "shape": [], "datatype": "FP32", "data": [1]}
    red.post("/v2/models/m/versions/1/infer", json={"inputs": [tensor]}).raise_for_status()
    assert red.post("/ops/m", json={"inputs": {"x": [1, 2, 3]}}).status_code == 422
    red.get("/ops/m/weights").raise_for_status()  # which is no call
    waited = time.perf_counter() - started

    assert samples(red, "model_version", "m") == {(): 2}
    calls = {("200", "1"): 3, ("200", "2"): 5, ("422", "2"): 1}
    assert samples(red, "model_calls_total", "m") == calls
    assert samples(red, "model_seconds_count", "m") == {("1",): 3, ("2",): 5}
    seconds = samples(red, "model_seconds_sum", "m")
    assert 0 < min(seconds.values()) < sum(seconds.values()) < waited
    lines = status("red")
    assert "idle 1 0 0 - -" in lines
    for version, count, failed in (("1", 3, 0), ("2", 6, 1)):
        pattern = rf"m {version} {count} {failed} ([\d.]+) ms ([\d.]+) ms"
        (row,) = filter(None, (re.fullmatch(pattern, line) for line in lines))
        mean, bound = map(float, row.groups())
        assert mean == pytest.approx(1000 * seconds[version,] / (count - failed), abs=0.06)
        assert bound >= mean - 0.06  # of so few calls, 95% is all

    put(red, "m")
    assert samples(red, "model_seconds_count", "m") == {("2",): 5}


def test_a_team_learns_nothing_of_anothers_private_op(teams, status):
    def total(client):
        lines = client.get("/metrics").text.splitlines()
        calls = (line for line in lines if re.match(r'opserve_requests_total.*"/ops/{name}"', line))
        return sum(float(line.split()[-1]) for line in calls)

    for name, share in (("secret", False), ("public", True)):
        put(teams.red, name, share=share)
        teams.red.post(f"/ops/{name}", json=CALL).raise_for_status()
    assert teams.blue.post("/ops/secret", json=CALL).status_code == 404
    shown = teams.blue.get("/metrics").text, teams.blue.get("/workers").text, *status("blue")
    assert "secret" not in str(shown)
    assert total(teams.blue) == total(teams.admin)
    for client, name in ((teams.red, "secret"), (teams.admin, "secret"), (teams.blue, "public")):
        assert samples(client, "model_calls_total", name) == {("200", "1"): 1}
        assert samples(client, "requests_total", name)["/ops/{name}", "200"] == 1

    teams.red.delete("/ops/secret").raise_for_status()
    assert "secret" not in teams.blue.get("/metrics").text
    put(teams.blue, "secret")
    assert samples(teams.blue, "requests_total", "secret") == {("/ops/{name}", "201"): 1}
    assert samples(teams.blue, "model_calls_total", "secret") == {}


WITH_FEW_LABELS = """
import sys, opserve.cli.main, opserve.http.op_metrics
opserve.http.op_metrics.MOST_OP_LABELS = 8
sys.exit(opserve.cli.main.main(sys.argv[sys.argv.index("serve") :]))
"""


@pytest.mark.slow
def test_ops_that_come_and_go_use_up_no_labels(start_server):
    client = start_server(prefix=[sys.executable, "-c", WITH_FEW_LABELS]).http
    for number in range(20):
        put(client, f"brief{number}")
        client.delete(f"/ops/brief{number}").raise_for_status()
    put(client, "lasting")
    client.post("/ops/lasting", json=CALL).raise_for_status()
    assert samples(client, "requests_total", "lasting")["/ops/{name}", "200"] == 1
    deletes = re.findall(r'op="(.*?)",.*status="204"} (\d+)', client.get("/metrics").text)
    assert len(deletes) <= 8
    assert sum(int(count) for _, count in deletes) == 20
