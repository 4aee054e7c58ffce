import contextlib
import json
import os
import signal

import psutil
import pytest

from tests.support.server import wait_until
from tests.support.wire import assert_problem, head, raw_connection, raw_reply

BODY = b'{"inputs": {"x": [2]}}'


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
@pytest.mark.slow
def test_a_signal_goes_unready_finishes_what_was_accepted_and_exits(start_server, number):
    server = start_server()
    worker = psutil.Process(server.workers()[0]["pid"])
    with raw_connection(server, head("/ops/scale", len(BODY)) + BODY[:5]) as accepted:
        wait_until(lambda: server.metric("opserve_inflight_bytes") > 0)
        server.process.send_signal(number)
        wait_until(lambda: server.http.get("/readyz").status_code == 503)
        server.process.send_signal(signal.SIGHUP)  # as systemd and a closing terminal add
        assert server.http.get("/healthz").status_code == 200
        refused = server.http.post("/ops/scale", content=BODY)
        assert_problem(refused, 503, "unavailable", "shutting down")
        assert refused.headers["retry-after"]
        accepted.sendall(BODY[5:])
        assert json.loads(raw_reply(accepted)[2])["outputs"]["out"]["data"] == [2]
    assert server.process.wait(30) == 0
    assert has_ended(worker)
    assert "Traceback" not in server.log


@pytest.mark.slow
def test_the_wait_for_accepted_calls_is_bounded(start_server):
    server = start_server("--shutdown-timeout", 0.2, "--client-timeout", 600)
    with raw_connection(server, head("/ops/scale", 100, "expect: 100-continue")) as unfinished:
        assert b"100 Continue" in unfinished.recv(100)
        server.process.terminate()
        assert server.process.wait(30) == 0
        with contextlib.suppress(ConnectionResetError):
            assert unfinished.recv(100) == b""


@pytest.mark.slow
def test_nothing_outlives_a_killed_front_end(start_server):
    named_before = set(os.listdir("/dev/shm"))
    server = start_server("--cpu-workers", 2, "--threads", 1)
    assert server.http.post("/ops/scale", content=BODY).status_code == 200
    front = psutil.Process(server.process.pid)
    shared = {
        part.path for part in front.memory_maps() if "memfd" in part.path or "shm" in part.path
    }
    assert shared == {"/memfd:opserve"} or shared == {"/memfd:opserve (deleted)"}
    children = front.children(recursive=True)
    assert len(children) == 2
    front.kill()
    wait_until(lambda: all(map(has_ended, children)))
    assert not {name for name in set(os.listdir("/dev/shm")) - named_before if "opserve" in name}
