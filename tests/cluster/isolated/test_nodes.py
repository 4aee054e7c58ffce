"""Nodes come and go. Each test leaves the cluster as the next expects it, so they run in order."""

import signal
from concurrent.futures import ThreadPoolExecutor

import psutil

from bench.private_cluster import Node
from opserve_kernels.host import usable_cores
from tests.cluster.helpers import FLAGS, front_end, keepers, opserve, stop_pool
from tests.cluster.isolated.stories import lose_a_node_under_load
from tests.pool.faults import outcome, ready_pids, tagged
from tests.support.server import wait_until

GELU = {"inputs": {"x": [-1, 0.5, 2]}}
UNAVAILABLE = (503, "unavailable")


def wait_for_readiness(front, status):
    wait_until(lambda: front.http.get("/readyz").status_code == status, 120, f"a {status}")


def assert_refuses_at_once(front):
    """A call that was made to wait would end in 504."""
    wait_for_readiness(front, 503)
    assert front.http.get("/healthz").status_code == 200
    for path, body in [("/ops/gelu", GELU), ("/ops/gelu?device=cuda", GELU), ("/workspaces", {})]:
        assert outcome(front.http.post(path, json={**body, "timeout": 1})) == UNAVAILABLE
    assert outcome(front.http.get("/workspaces/any?timeout=1")) == UNAVAILABLE


def test_killing_a_node_under_load_loses_no_stateless_call(cluster, fronts, faults):
    urls = [front.url for front in fronts]
    lose_a_node_under_load(cluster.nodes[1], fronts, urls, faults, Node.kill)


def test_a_gpu_node_that_joins_gets_work_until_it_falls_silent(cluster, fronts, local):
    """The GPU is simulated. Ray is told of it, and places the worker as it would for a real one."""
    http = fronts[0].http
    assert outcome(http.post("/ops/gelu?device=cuda", json=GELU)) == (422, "invalid_request")
    node = cluster.add_node(cpus=0, gpus=1)
    for front in fronts:
        ready_pids(front, 2)
        reply = front.http.post("/ops/gelu", json=GELU).json()
        assert (reply["device"], reply["backend"]) == ("cuda:0", "cuda")
        assert reply["outputs"] == local.http.post("/ops/gelu", json=GELU).json()["outputs"]
    workspace = http.post("/workspaces", json={"device": "cuda"}).headers["location"]

    node.send_signal(signal.SIGSTOP)  # as a cut cable looks: no reply, and no reset
    assert http.post("/ops/gelu", json=GELU).json()["device"] == "cpu"
    assert outcome(http.get(workspace)) == (410, "workspace_lost")
    node.kill()
    assert outcome(http.post("/ops/gelu?device=cuda", json=GELU)) == UNAVAILABLE

    cluster.add_node(cpus=0, gpus=1)
    ready_pids(fronts[0], 2)
    assert http.post("/ops/gelu?device=cuda", json=GELU).json()["device"] == "cuda:0"


def test_front_ends_outlast_a_silent_cluster_and_repeat_no_change(cluster, fronts, faults):
    http, head = fronts[0].http, cluster.nodes[0]
    workspace = http.post("/workspaces", json={"device": "cpu"}).json()["id"]
    faults.hold("change", *ready_pids(fronts[0], 2))
    with ThreadPoolExecutor() as threads:
        graph = tagged("change", workspace=workspace, keep={"w": "out"})
        change = threads.submit(http.post, "/graph", json=graph)
        faults.wait_for_start("change")
        next_in_line = threads.submit(http.get, f"/workspaces/{workspace}")
        head.send_signal(signal.SIGSTOP)
        assert outcome(next_in_line.result()) == UNAVAILABLE
        assert outcome(change.result()) == (504, "deadline_exceeded")
        assert "may or may not" in change.result().json()["detail"]
    for front in fronts:
        assert_refuses_at_once(front)
    faults.release("change")
    head.send_signal(signal.SIGCONT)
    for front in fronts:
        wait_for_readiness(front, 200)
    assert http.get(f"/workspaces/{workspace}").json()["version"] == 1
    assert len(faults.pids("change")) == 1


def test_front_ends_make_a_new_pool_when_the_head_is_replaced(cluster, fronts):
    for node in cluster.nodes:
        node.kill()
    done = opserve("stop-pool", "--ray-address", cluster.address, env=cluster.environment)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    with front_end(cluster, *FLAGS) as early:
        early.wait_for_log("is unreachable")
        for front in (*fronts, early):
            assert_refuses_at_once(front)
        cluster.add_head()
        (pids,) = {tuple(ready_pids(front, 1)) for front in (*fronts, early)}
        workspace = early.http.post("/workspaces").headers["location"]
    assert [front.http.get(workspace).status_code for front in fronts] == [200, 200]
    assert set(pids) < {process.pid for process in cluster.nodes[-1].processes()}


def test_a_stopped_pool_stays_stopped_until_a_front_end_starts(cluster, fronts):
    (pid,) = ready_pids(fronts[0], 1)
    assert stop_pool(cluster).startswith("stopped: keeper, cpu-")
    wait_until(lambda: not psutil.pid_exists(pid), what="the worker's end")
    for front in fronts:
        assert_refuses_at_once(front)
        front.wait_for_log("the pool has been stopped")
    assert stop_pool(cluster).startswith("no pool is running")
    cluster.add_node()
    with front_end(cluster, "--cpu-workers", 2):
        pids = set(ready_pids(fronts[0], 2))
    for node in cluster.nodes[-2:]:
        assert len({process.pid for process in node.processes()} & pids) == 1
    assert fronts[0].http.post("/ops/gelu", json=GELU).status_code == 200


def test_a_call_is_not_blamed_for_the_workers_of_a_stopped_pool(cluster, fronts):
    pids = ready_pids(fronts[0], 2)
    stop_pool(cluster)
    wait_until(lambda: not any(map(psutil.pid_exists, pids)), what="the workers' end")
    assert outcome(fronts[0].http.post("/ops/gelu", json=GELU)) == UNAVAILABLE


def test_workers_get_the_cores_of_a_node_that_joins_after_the_pool_is_made(cluster, fronts):
    for front in fronts:  # or one of them might make the pool
        front.stop()
    for node in cluster.nodes:
        node.kill()
    cluster.add_head(cpus=0)
    with ThreadPoolExecutor() as threads:
        starting = threads.submit(front_end, cluster, "--cpu-workers", 1)
        wait_until(lambda: keepers(cluster.nodes[-1]), 120, "the keeper")
        cluster.add_node(cpus=2)
        with starting.result() as front:
            assert f"{min(2, usable_cores())} thread" in front.banner


def test_a_new_front_end_replaces_a_keeper_that_hung_before_it_came(cluster):
    (keeper,) = keepers(cluster.nodes[-2])
    keeper.suspend()
    with front_end(cluster, "--cpu-workers", 1) as front:
        wait_for_readiness(front, 200)
    assert not keeper.is_running()


def test_a_cluster_whose_nodes_have_no_whole_cpu_says_so(cluster):
    """Ray declares no CPU for a container that is limited to under one."""
    for node in cluster.nodes:
        node.kill()
    cluster.add_head(cpus=0)
    with front_end(cluster) as front:
        assert front.wait_for_log("--num-cpus=1")["level"] == "warning"
        reply = front.http.post("/ops/gelu", json=GELU)
        assert (outcome(reply), "--num-cpus=1" in reply.text) == (UNAVAILABLE, True)
        cluster.add_node()
        wait_for_readiness(front, 200)
        assert front.http.post("/ops/gelu", json=GELU).status_code == 200
