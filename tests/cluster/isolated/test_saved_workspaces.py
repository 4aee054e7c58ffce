"""Workspaces and quotas behind several front ends, through a dead worker and `stop-pool`."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

from opserve_client import Client
from tests.cluster.helpers import FLAGS, front_end, stop_pool
from tests.pool.faults import outcome, ready_pids
from tests.stored.support import outputs_of
from tests.stored.test_saved_workspaces import TENSORS
from tests.support.server import wait_until
from tests.training.support import bits

KEYS = '[search]\nkey = "search"\nworkspace_bytes = 4000\n'
SEARCH = {"authorization": "Bearer search"}


def test_checkpoints_are_shared_and_stop_pool_saves_every_workspace(cluster, tmp_path):
    (tmp_path / "keys.toml").write_text(KEYS)
    flags = (*FLAGS, "--state-dir", tmp_path / "state", "--keys-file", tmp_path / "keys.toml")
    with front_end(cluster, *flags) as first, front_end(cluster, *flags) as second:
        fronts, pids = (first, second), ready_pids(first, 2)
        path = f"/workspaces/{first.http.post('/workspaces').json()['id']}"
        first.http.post(f"{path}/tensors", json={"inputs": {"w": [1]}})
        assert second.http.post(f"{path}/checkpoint").json()["checkpoint_version"] == 1
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        for front in fronts:
            assert front.http.get(path).json()["checkpoint_version"] == 1
            wait_until(lambda: not set(ready_pids(front, 2)) & set(pids), 120)  # noqa: B023
        with ThreadPoolExecutor(4) as threads:
            replies = threads.map(lambda front: front.http.post(f"{path}/restore"), fronts * 2)
            assert [reply.json()["version"] for reply in replies] == [1] * 4
        second.http.post(f"{path}/tensors", json={"inputs": {"w": [2]}})
        assert outputs_of(first.http.get(f"{path}/tensors?encoding=list")) == {"w": [2]}

        def store(front):
            made = front.http.post("/workspaces", headers=SEARCH).json()["id"]
            body = {"inputs": {"w": [0] * 600}}
            return outcome(
                front.http.post(f"/workspaces/{made}/tensors", json=body, headers=SEARCH)
            )

        assert list(map(store, fronts)) == [(200, None), (507, "out_of_memory")]
        with Client(first.url, api_key="first") as ops:
            space = ops.workspace()
            space.update(TENSORS)
        stop_pool(cluster)

    with front_end(cluster, *flags) as later, Client(later.url, api_key="first") as ops:
        assert bits(ops.open_workspace(space.id).fetch()) == bits(TENSORS)
        reply = later.http.get(f"{path}/tensors?encoding=list")
        assert (outputs_of(reply), reply.json()["version"]) == ({"w": [2]}, 2)
        assert len(later.http.get("/workspaces", headers=SEARCH).json()["workspaces"]) == 2
