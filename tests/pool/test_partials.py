"""Jobs that send several answers, as a profiled call's events show them."""

import contextlib
import http.client
import json
import os
import signal
import socket

import psutil
import pytest

from bench.private_cluster import is_isolated
from opserve.protocol.link import UNREAD_PARTS
from tests.cluster.helpers import KEYS
from tests.pool.faults import products, tagged
from tests.support.server import wait_until

WORKERS = 1
EVENTS = {"accept": "text/event-stream"}
SECOND = {"authorization": "Bearer second"}
KERNELS = 400


def wordy(**fields):
    """Many kernels, whose events together are far more than the sockets hold."""
    return products("wordy", KERNELS, side=2, profile=True, **fields)


def events_in(lines):
    lines = iter(lines)
    for name in lines:
        data, blank = next(lines), next(lines)
        assert (name[:7], data[:6], blank.strip()) == (b"event: ", b"data: ", b"")
        yield name[7:].strip().decode(), json.loads(data[6:])


@contextlib.contextmanager
def streaming(pool, graph):
    """Gives the events, which are read only as they are asked for."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", pool.port, 90)) as connection:
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
        headers = {**EVENTS, "authorization": pool.http.headers["authorization"]}
        connection.request("POST", "/graph", json.dumps(graph), headers)
        with connection.getresponse() as reply:
            assert reply.status == 200, reply.read()
            yield events_in(reply)


def wait_until_held_back(pool, faults):
    """Other calls come and go, and the job sends nothing more."""

    def is_still():
        before = faults.calls("partial")
        for _ in range(10):
            assert pool.http.post("/graph", json=tagged("other")).status_code == 200
        return faults.calls("partial") == before

    wait_until(is_still, what="the job's wait")
    assert UNREAD_PARTS <= faults.calls("partial") < KERNELS
    assert not faults.calls("ended")


def assert_whole(events):
    *kernels, (name, reply) = events
    assert (name, reply["outputs"]["out"]["data"]) == ("reply", 0)
    assert len(kernels) >= KERNELS
    expected = [("kernel", line["nodes"]) for line in reply["profile"]]
    assert [(name, line["nodes"]) for name, line in kernels] == expected


def test_each_kernel_is_an_event_and_text_stays_text(pool):
    graph = products("plain", 2, side=2, profile=True)
    graph["nodes"][1]["label"] = label = 'event: reply data: "\\n\\n'
    for _ in range(3):  # the last is a cached call
        reply = pool.http.post("/graph", json=graph, headers=EVENTS)
        assert reply.headers["content-type"] == "text/event-stream"
        *kernels, (name, last) = events_in(reply.content.splitlines())
        assert (name, last["outputs"]["out"]["data"]) == ("reply", 0)
        assert kernels == [("kernel", line) for line in last["profile"]]
        assert any(label in str(node) for _, line in kernels for node in line["nodes"])
    assert pool.http.post("/graph", json=graph).json()["outputs"]["out"]["data"] == 0


def test_a_call_with_no_profile_is_one_event_and_a_refusal_keeps_its_status(pool):
    reply = pool.http.post("/ops/scale?scale=2", json={"inputs": {"x": [3]}}, headers=EVENTS)
    [(name, last)] = events_in(reply.content.splitlines())
    assert (name, last["outputs"]["out"]["data"]) == ("reply", [6])
    assert pool.http.post("/ops/scale", json={"inputs": {}}, headers=EVENTS).status_code == 422


def test_a_failure_is_the_last_event(pool):
    graph = products("plain", 1, side=1, profile=True, check_nan=True)
    graph["nodes"].append(
        {"op": "divide", "inputs": {"x": "out", "y": "out"}, "outputs": {"out": "n"}}
    )
    graph["nodes"][-1]["label"], graph["outputs"] = "0/0", ["n"]
    reply = pool.http.post("/graph", json=graph, headers=EVENTS)
    (first, _), *_, (name, problem) = events_in(reply.content.splitlines())
    assert (first, name, problem["code"]) == ("kernel", "error", "not_a_number")


def test_a_client_of_http_1_0_gets_no_chunks(pool):
    body = json.dumps(tagged("plain", profile=True))
    head = (
        f"Accept: text/event-stream\r\nAuthorization: Bearer first\r\nContent-Length: {len(body)}"
    )
    with socket.create_connection(("127.0.0.1", pool.port), 90) as connection:
        connection.sendall(f"POST /graph HTTP/1.0\r\n{head}\r\n\r\n{body}".encode())
        reply = b"".join(iter(lambda: connection.recv(4096), b"")).partition(b"\r\n\r\n")[2]
    assert [name for name, _ in events_in(reply.splitlines())] == ["kernel", "reply"]


def test_a_job_waits_for_its_reader_while_others_run(pool, faults):
    with streaming(pool, wordy()) as events:
        wait_until_held_back(pool, faults)
        assert_whole(list(events))


@pytest.mark.slow
def test_a_job_does_not_wait_for_its_reader_while_another_needs_its_memory(start_server, faults):
    flags = "--cpu-workers", 1, "--max-result-bytes", "256KiB", "--client-timeout", 600
    server = start_server(*flags, env={**faults.environment, **KEYS})
    try:
        graph = products("wordy", KERNELS, side=128, profile=True, timeout=600)
        with streaming(server, graph) as events:
            wait_until(lambda: faults.calls("partial") >= UNREAD_PARTS, what="the first events")
            other = products("other", 3, side=128, timeout=20)
            reply = server.http.post("/graph", json=other, headers=SECOND)
            assert reply.status_code == 200, reply.text
            assert_whole(list(events))
    finally:
        faults.reset()


def test_a_job_stops_when_its_reader_hangs_up(pool, faults):
    with streaming(pool, wordy()):
        wait_until_held_back(pool, faults)
    wait_until(lambda: faults.calls("ended"), what="the job's end")
    assert faults.calls("partial") < KERNELS
    wait_until(lambda: pool.metric("opserve_inflight_bytes") == 0, what="its memory's return")


def test_a_deadline_stops_a_job_that_waits_for_its_reader(pool, faults):
    with streaming(pool, wordy()) as events:  # so that compiling takes none of its time
        assert_whole(list(events))
    faults.reset()
    with streaming(pool, wordy(timeout=2)):
        wait_until(lambda: faults.calls("ended"), what="the job's end")
        assert faults.calls("partial") < KERNELS


@pytest.mark.slow
def test_a_job_that_runs_again_repeats_nothing_and_holds_up_no_other(pool, faults, pids):
    with streaming(pool, wordy()) as first, streaming(pool, wordy()) as second:
        begun = [next(first) for _ in range(2 * UNREAD_PARTS)]
        os.kill(pids[0], signal.SIGKILL)
        faults.wait_for_start("wordy", 4)
        assert_whole(list(second))
        assert_whole([*begun, *first])


@pytest.mark.slow
def test_a_reader_is_told_when_its_workspace_is_lost(pool, faults, pids, make_workspace):
    with streaming(pool, wordy(workspace=make_workspace())) as events:
        os.kill(pids[0], signal.SIGKILL)
        *_, (name, problem) = events
    assert (name, problem["code"]) == ("error", "workspace_lost")


def test_a_change_that_has_begun_is_finished_when_its_reader_goes(pool, faults, make_workspace):
    path, names = (
        f"/workspaces/{(workspace := make_workspace())}",
        [f"w{n}" for n in range(KERNELS)],
    )
    tensors = {name: [0.0] * (700 + n) for n, name in enumerate(names)}  # enough to overwrite
    assert pool.http.post(f"{path}/tensors", json={"inputs": tensors}).status_code == 200
    graph = {
        "inputs": {"@wordy": [1.0], **{name: {"ref": name} for name in names}},
        "nodes": [
            {"op": "add", "inputs": {"x": name, "y": "@wordy"}, "outputs": {"out": f"{name}+"}}
            for name in names
        ],
        "keep": {name: f"{name}+" for name in names},
    }
    with streaming(pool, {**graph, "outputs": [], "workspace": workspace, "profile": True}):
        wait_until_held_back(pool, faults)
        assert "committed" in faults.order()
    wait_until(lambda: pool.http.get(path).json()["version"] == 2, what="the change")


@pytest.mark.slow
@pytest.mark.skipif(not is_isolated(), reason="a local worker ends with its front end")
def test_a_job_is_dropped_when_its_front_end_loses_the_cluster(pool, faults):
    children = psutil.Process(pool.process.pid).children()
    [relay] = [child for child in children if "opserve.cluster.relay" in child.cmdline()]
    with streaming(pool, wordy()):
        wait_until_held_back(pool, faults)
        relay.kill()
        wait_until(lambda: faults.calls("ended"), 60, "the job's end")
