"""Queueing, giving up, and a pool with no worker left."""

import contextlib
import os
import signal

import pytest

from tests.pool.faults import (
    abandoned,
    endless_products,
    outcome,
    products,
    ready_pids,
    tagged,
    wait_for_jobs,
)
from tests.support.server import wait_until

WORKERS = 1


@pytest.fixture
def blocked(pool, pids, faults, begin):
    """Keeps the worker busy, with its pipeline full, until it is called."""
    faults.hold("block", *pids)
    calls = [begin(products("block", 4, 256)) for _ in range(2)]
    faults.wait_for_start("block")
    wait_for_jobs(pool, 2)

    def unblock():
        faults.release("block")
        assert [call.result().status_code for call in calls] == [200, 200]

    return unblock


def test_queued_work_is_dropped_when_its_caller_gives_up(pool, faults, blocked):
    late = pool.http.post("/graph", json=tagged("late", timeout=0.05))
    assert outcome(late) == (504, "deadline_exceeded")
    with abandoned(pool, tagged("gone")):
        wait_for_jobs(pool, 3)
    wait_for_jobs(pool, 2)
    blocked()
    assert pool.http.post("/graph", json=tagged("wanted")).status_code == 200
    assert faults.order() == ["block", "block", "wanted"]


@pytest.mark.parametrize("how", ["deadline", "disconnect"])
def test_a_graph_stops_at_its_next_step(pool, pids, faults, make_workspace, how):
    """It would take minutes to finish, and would then change the workspace."""
    workspace = make_workspace()
    graph = products("endless", 4000, workspace=workspace, keep={"w": "out"})
    if how == "deadline":
        while not faults.pids("endless"):  # the time may run out before it has been checked
            reply = pool.http.post("/graph", json={**graph, "timeout": 1})
            assert outcome(reply) == (504, "deadline_exceeded")
    else:
        with abandoned(pool, graph):
            faults.wait_for_start("endless")
    assert pool.http.get(f"/workspaces/{workspace}?timeout=30").json()["version"] == 0
    assert ready_pids(pool, 1) == pids


@pytest.fixture
def flood(pool, faults):
    """One key's three calls, of which the first is running and none ends before the test does."""
    with contextlib.ExitStack() as calls:
        for _ in range(3):
            calls.enter_context(abandoned(pool, endless_products("flood")))
        faults.wait_for_start("flood")
        wait_for_jobs(pool, 3)
        yield
    wait_for_jobs(pool, 0)
    pool.http.post("/graph", json=tagged("small"))  # by when the worker has dropped them too


@pytest.mark.usefixtures("flood")
def test_a_small_call_overtakes_a_flood_of_large_ones(pool):
    for _ in range(3):
        assert pool.http.post("/graph", json=tagged("small")).status_code == 200
    assert pool.metric("opserve_queued_jobs") == 3


@pytest.mark.usefixtures("flood")
def test_one_key_cannot_starve_another(pool, faults):
    """Its call is as large as those of the flood and came last, yet starts before one has ended."""
    with abandoned(pool, endless_products("modest"), "Bearer second"):
        faults.wait_for_start("modest")
        assert pool.metric("opserve_queued_jobs") == 4


def test_a_workspace_whose_maker_gave_up_is_not_left_behind(pool, pids, faults, begin):
    faults.hold("small", *pids)
    small = begin(tagged("small"))  # so cheap that the next job is sent ahead
    faults.wait_for_start("small")
    assert pool.http.post("/workspaces", json={"timeout": 0.05}).status_code == 504
    faults.release("small")
    small.result()
    wait_for_jobs(pool, 0)
    witness = pool.http.post("/workspaces").json()["id"]
    pool.http.post(f"/workspaces/{witness}/tensors", json={"inputs": {"w": [1]}})
    wait_until(lambda: pool.metric("opserve_workspace_bytes") == 4, what="a fresh count")
    assert pool.metric("opserve_workspaces") == 1
    pool.http.delete(f"/workspaces/{witness}")


def test_calls_behind_a_fatal_one_wait_for_the_replacement(pool, pids, faults, begin):
    faults.hold("first", *pids)
    calls = [begin(tagged("first"))]
    faults.wait_for_start("first")
    calls += [begin(tagged("behind")) for _ in range(20)]
    wait_for_jobs(pool, 21)
    assert pool.http.post("/graph", json=tagged("late", timeout=0.05)).status_code == 504
    os.kill(pids[0], signal.SIGKILL)
    assert {call.result().status_code for call in calls} == {200}
    assert sorted(faults.order()) == ["behind"] * 20 + ["first"] * 2


@pytest.mark.slow
def test_a_crash_loop_is_reported_and_outlived(pool, pids, faults):
    assert pool.http.get("/readyz").status_code == 200
    with faults.crashing_at_start():
        os.kill(pids[0], signal.SIGKILL)
        wait_until(lambda: pool.workers()[0]["state"] == "failed", 120, "giving up")
        assert faults.crashes() >= 3
        assert outcome(pool.http.get("/readyz")) == (503, "unavailable")
        assert pool.http.get("/healthz").status_code == 200
        assert pool.metric("opserve_worker_ready") == 0
        refusals = pool.http.post("/graph", json=tagged("any")), pool.http.post("/workspaces")
        for reply in refusals:
            assert outcome(reply) == (503, "unavailable")
            assert reply.headers["retry-after"]
    assert ready_pids(pool, 1) != pids
    assert pool.http.get("/readyz").status_code == 200
    assert pool.http.post("/graph", json=tagged("any")).status_code == 200
    assert "is being replaced" in pool.log
