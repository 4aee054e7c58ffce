"""Two front ends on one pool."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import psutil
import pytest
from ml_dtypes import bfloat16

from tests.cluster.helpers import FLAGS, front_end, keepers, opserve
from tests.cluster.isolated.stories import clients, train
from tests.pool.faults import outcome, ready_pids, tagged
from tests.support.server import wait_until

SECOND_KEY = {"authorization": "Bearer second"}


def test_they_share_one_worker_on_each_node(cluster, fronts, faults):
    pids = ready_pids(fronts[0], 2)
    assert ready_pids(fronts[1], 2) == pids
    for node in cluster.nodes:
        assert len({process.pid for process in node.processes()} & set(pids)) == 1
    assert faults.keys_seen() == dict.fromkeys(pids, "none")


def test_training_alternates_between_them_and_matches_a_local_run(fronts, local):
    assert train(fronts[0].url, fronts[1].url) == train(local.url)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.float64])
def test_tensors_of_any_size_give_the_local_bits(fronts, local, dtype):
    random = np.random.default_rng(1)
    with ExitStack() as stack:
        callers = clients(stack, [fronts[0].url, local.url])
        for shape in [(), (0, 3), (3,), (37, 41), (1 << 20,)]:
            x = random.standard_normal(shape).astype(dtype)
            got, expected = (caller.dropout(x, seed=3) for caller in callers)
            for mine, theirs in zip(got, expected, strict=True):
                assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
                assert mine.tobytes() == theirs.tobytes()


def test_each_sees_the_shapes_and_versions_that_the_other_made(fronts):
    first, second = (front.http for front in fronts)
    workspace = first.post("/workspaces").json()["id"]
    call = {"inputs": {"x": {"ref": "w"}}, "attrs": {"scale": 2}, "workspace": workspace}
    for writer, reader, data in [(first, first, [1]), (second, first, [[1, 2], [3, 4]])]:
        writer.post(f"/workspaces/{workspace}/tensors", json={"inputs": {"w": data}})
        reply = reader.post("/ops/scale?encoding=list", json=call).json()
        assert reply["outputs"]["out"]["data"] == (2 * np.array(data)).tolist()
    assert outcome(first.post("/ops/scale?if_version=1", json=call)) == (409, "version_conflict")
    assert second.delete(f"/workspaces/{workspace}").status_code == 204
    assert outcome(first.post("/ops/scale", json=call)) == (404, "unknown_workspace")


def test_ownership_and_quotas_hold_across_them(fronts):
    first, second = (front.http for front in fronts)
    made = [http.post("/workspaces").headers["location"] for http in (first, second) * 2]
    for http in (first, second):
        assert outcome(http.post("/workspaces")) == (507, "out_of_memory")
        assert outcome(http.get(made[0], headers=SECOND_KEY)) == (404, "unknown_workspace")
    assert second.post("/workspaces", headers=SECOND_KEY).status_code == 201
    assert second.delete(made.pop(0)).status_code == 204
    made.append(first.post("/workspaces").headers["location"])
    assert [first.delete(path).status_code for path in made] == [204] * 4


def test_a_workspace_outlives_its_front_end(cluster, fronts):
    with front_end(cluster, *FLAGS, "--cpu-workers", 5) as maker:
        maker.wait_for_log("the pool keeps the settings it began with")
        path = maker.http.post("/workspaces").headers["location"]
        maker.http.post(f"{path}/tensors", json={"inputs": {"w": [1, 2]}})
        (relay,) = psutil.Process(maker.process.pid).children()
        maker.process.kill()
        wait_until(lambda: not relay.is_running(), what="the relay's end")

    assert fronts[1].http.get(f"{path}/tensors?encoding=list").json()["outputs"]["w"]["data"] == [
        1,
        2,
    ]
    assert fronts[0].http.delete(path).status_code == 204


def test_a_new_keeper_adopts_a_worker_that_is_busy(cluster, fronts, faults):
    pids, http = ready_pids(fronts[0], 2), fronts[0].http
    workspace = http.post("/workspaces").json()["id"]
    faults.hold("long", *pids)
    with ThreadPoolExecutor() as threads:
        graph = tagged("long", workspace=workspace, keep={"w": "out"})
        change = threads.submit(http.post, "/graph", json=graph)
        faults.wait_for_start("long")
        keepers(cluster.nodes[0])[0].kill()
        with front_end(cluster, *FLAGS) as late:
            states = [worker["state"] for worker in late.workers()]
        faults.release("long")
    assert states == ["ready", "ready"]
    assert change.result().status_code in (200, 504)  # 504 if its front end rejoined meanwhile
    assert ready_pids(fronts[0], 2) == pids
    assert http.get(f"/workspaces/{workspace}").json()["version"] == 1
    assert http.delete(f"/workspaces/{workspace}").status_code == 204


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_workers_and_workspaces_outlive_the_keeper(cluster, fronts, blow):
    pids, http = ready_pids(fronts[0], 2), fronts[1].http
    # This front end may still be rejoining, since an earlier test has killed the keeper too.
    path = wait_until(lambda: http.post("/workspaces").headers.get("location"), 120)
    (keeper,) = keepers(cluster.nodes[0])
    os.kill(keeper.pid, blow)

    def can_count_again():
        assert http.get(path).status_code in (200, 503)
        return http.post("/workspaces").is_success

    wait_until(can_count_again, 120, "a new keeper")
    assert not keeper.is_running()
    assert [ready_pids(front, 2) for front in fronts] == [pids, pids]
    wait_until(lambda: http.post("/workspaces").status_code == 507, what="--max-workspaces")
    held = {each["id"] for each in http.get("/workspaces").json()["workspaces"]}
    assert path.removeprefix("/workspaces/") in held
    assert [http.delete(f"/workspaces/{key}").status_code for key in held] == [204] * 4


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        ({"FAULTS_VERSION": "9.9.9"}, "and this is 9.9.9"),
        ({"RAY_AUTH_TOKEN": "0" * 64}, "RAY_AUTH_TOKEN"),
        ({"RAY_AUTH_MODE": "disabled"}, "RAY_AUTH_TOKEN"),
        ({"OPSERVE_RAY_ADDRESS": "local"}, "expected the head's HOST:PORT, got 'local'"),
    ],
    ids=["version", "wrong-token", "no-token", "address"],
)
def test_a_front_end_that_does_not_belong_says_why(cluster, fronts, environment, cause):
    environment = {**cluster.environment, "OPSERVE_RAY_ADDRESS": cluster.address, **environment}
    done = opserve("serve", "--port", "0", env=environment)
    assert done.returncode == 2
    assert cause in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
