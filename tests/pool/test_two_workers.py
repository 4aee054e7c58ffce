"""Placement, and what becomes of calls and workspaces when one worker of two is lost."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.ops import philox
from tests.pool.faults import outcome, ready_pids, tagged, wait_for_jobs
from tests.stored.support import call, delete_all, outputs_of, stamped_graph, store
from tests.support.server import wait_until

WORKERS = 2
SECOND_KEY = {"authorization": "Bearer second"}


def test_calls_go_to_the_least_loaded_worker(pool, pids, faults, begin):
    faults.hold("long", *pids)
    long = begin(tagged("long"))
    busy = faults.wait_for_start("long")
    for _ in range(6):
        assert pool.http.post("/graph", json=tagged("short")).status_code == 200
    assert set(faults.pids("short")) == set(pids) - {busy}
    faults.release("long")
    assert long.result().json()["outputs"]["out"]["data"] == [2, 4]


def test_workspaces_are_spread_and_their_calls_follow_them(pool, pids, faults, make_workspace):
    for workspace in [make_workspace(), make_workspace()] * 2:
        assert pool.http.post("/graph", json=tagged("in", workspace=workspace)).status_code == 200
    first, second, *again = faults.pids("in")
    assert {first, second} == set(pids)
    assert again == [first, second]


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.slow
def test_a_lost_worker_is_replaced_and_its_call_runs_again(pool, pids, faults, begin, blow):
    restarts = {worker["pid"]: worker["restarts"] for worker in pool.workers()}
    node = {"op": "dropout", "inputs": {"x": "@drop"}, "outputs": {"mask": "mask"}}
    faults.hold("drop", *pids)
    call = begin({"inputs": {"@drop": [1] * 64}, "nodes": [node], "outputs": ["mask"]})
    victim = faults.wait_for_start("drop")
    os.kill(victim, blow)
    assert faults.wait_for_start("drop", 2) != victim
    faults.release("drop")

    reply = call.result().json()
    draws = philox.uniforms(64, reply["attrs"][0]["seed"], 0, philox.DROPOUT)
    assert reply["outputs"]["mask"]["data"] == [int(u >= 0.5) for u in draws]
    wait_until(lambda: not psutil.pid_exists(victim), what="the victim's end")
    assert set(pids) - set(ready_pids(pool, 2)) == {victim}
    now = [worker["restarts"] for worker in pool.workers()]
    assert now == [restarts[pid] + (pid == victim) for pid in pids]


def stamped_call(tag, op="stamped"):
    node = {"op": op, "inputs": {"x": f"@{tag}"}, "outputs": {"by_a": "a", "by_b": "b"}}
    return {"inputs": {f"@{tag}": [1, 2]}, "nodes": [node], "outputs": ["a", "b"]}


def mapped_weights(pid):
    maps = psutil.Process(pid).memory_maps(grouped=False)
    return [(m.path, m.perms) for m in maps if "weights.safetensors" in m.path]


@pytest.mark.slow
def test_calls_to_a_stored_op_run_side_by_side_and_outlive_workers_and_versions(
    pool, pids, faults, begin
):
    store(pool, "stamped", stamped_graph(3))
    faults.hold("old", *pids)
    calls = [begin(stamped_call("old")) for _ in range(2)]
    faults.wait_for_start("old", 2)
    assert set(faults.pids("old")) == set(pids)
    ((file, permissions),) = mapped_weights(pids[0])
    assert (mapped_weights(pids[1]), permissions) == ([(file, "r--s")], "r--s")

    store(pool, "stamped", stamped_graph(5))
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    for reply in calls:
        assert outputs_of(reply.result()) == {"a": [3, 6], "b": [3, 6]}
    assert outputs_of(begin(stamped_call("new")).result()) == {"a": [5, 10], "b": [5, 10]}

    delete_all(pool)
    replaced = ready_pids(pool, 2)
    wait_until(lambda: not any(map(mapped_weights, replaced)), what="the weights' release")
    assert not os.path.exists(file)


@pytest.mark.slow
def test_replacing_an_op_under_load_fails_no_call_and_mixes_no_versions(pool):
    last, answered = 25, 1
    store(pool, "stamped", stamped_graph(1))

    def keep_calling():
        seen = 0
        while seen < last:
            least = max(seen, answered)
            got = outputs_of(call(pool, "stamped", x=[1, 1]))
            seen = got["by_a"][0]
            assert got == {"by_a": [seen] * 2, "by_b": [seen] * 2}
            assert seen >= least

    with ThreadPoolExecutor(4) as threads:
        callers = [threads.submit(keep_calling) for _ in range(4)]
        for stamp in range(2, last + 1):
            store(pool, "stamped", stamped_graph(stamp))
            answered = stamp
    for caller in callers:
        caller.result()
    delete_all(pool)


@pytest.mark.slow
def test_workspaces_die_with_their_worker_alone(pool, pids, faults, begin, make_workspace):
    doomed, spared = make_workspace(), make_workspace()
    faults.hold("step", *pids)
    running = begin(tagged("step", workspace=doomed, keep={"w": "out"}))
    victim = faults.wait_for_start("step")
    waiting = begin(tagged("next", workspace=doomed))
    os.kill(victim, signal.SIGKILL)

    lost = (410, "workspace_lost")
    assert outcome(running.result()) == outcome(waiting.result()) == lost
    ready_pids(pool, 2)
    assert faults.order() == ["step"]
    assert outcome(pool.http.get(f"/workspaces/{doomed}")) == lost
    assert outcome(pool.http.delete(f"/workspaces/{doomed}")) == lost
    strangers = pool.http.get(f"/workspaces/{doomed}", headers=SECOND_KEY)
    assert outcome(strangers) == (404, "unknown_workspace")
    assert pool.http.get(f"/workspaces/{spared}").status_code == 200


def test_the_workspace_limit_holds_across_workers(pool, pids, make_workspace):
    def is_full():
        return outcome(pool.http.post("/workspaces")) == (507, "out_of_memory")

    made = [make_workspace() for _ in range(4)]
    assert is_full()
    others = pool.http.post("/workspaces", headers=SECOND_KEY).json()["id"]
    assert pool.http.delete(f"/workspaces/{others}", headers=SECOND_KEY).status_code == 204
    wait_until(lambda: pool.metric("opserve_workspaces") == 4, what="the refused one's removal")

    pool.http.delete(f"/workspaces/{made.pop()}")
    make_workspace(ttl=0.001)
    wait_until(lambda: len(pool.http.get("/workspaces").json()["workspaces"]) == 3, what="expiry")
    made.append(make_workspace())
    assert is_full()

    os.kill(pids[0], signal.SIGKILL)
    lost = sum(pool.http.get(f"/workspaces/{one}").status_code == 410 for one in made)
    assert 0 < lost < 4
    for _ in range(lost):
        make_workspace()
    assert is_full()


def test_a_race_for_workspaces_never_passes_the_limit(pool):
    with ThreadPoolExecutor(12) as threads:
        replies = list(threads.map(lambda _: pool.http.post("/workspaces"), range(12)))
    made = [reply.json()["id"] for reply in replies if reply.status_code == 201]
    for workspace in made:
        pool.http.delete(f"/workspaces/{workspace}")
    assert sorted(reply.status_code for reply in replies) == [201] * 4 + [507] * 8


@pytest.mark.slow
def test_a_call_that_kills_two_workers_is_given_up(pool, faults):
    reply = pool.http.post("/graph", json=tagged("poison"))
    assert outcome(reply) == (500, "internal")
    assert "two workers died" in reply.json()["detail"]
    assert pool.http.post("/graph", json=tagged("next")).status_code == 200
    assert len(set(faults.pids("poison"))) == 2
    wait_for_jobs(pool, 0)
    wait_until(lambda: pool.metric("opserve_inflight_bytes") == 0, what="the memory's return")


@pytest.mark.slow
def test_a_worker_that_beats_but_never_finishes_is_replaced(pool, pids, faults, begin):
    faults.hold("stuck", *pids)
    call = begin(tagged("stuck", timeout=85))
    stuck = faults.wait_for_start("stuck")
    faults.wait_for_start("stuck", 2)
    faults.release("stuck")
    assert call.result().status_code == 200
    wait_until(lambda: not psutil.pid_exists(stuck), what="the stuck worker's end")
