"""Workspaces move to disk, come back and change hands, through any front end."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from opserve_client import WorkspaceGoneError
from tests.cluster.helpers import FLAGS, front_end, opserve
from tests.stored.faults import StateFaults
from tests.stored.test_idle_workspaces import adding_one, listed, wait_for_disk
from tests.stored.test_reassign import reassign, write_keys
from tests.stored.test_saved_workspaces import client


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return StateFaults(tmp_path_factory.mktemp("faults"))


def test_an_idle_hour_a_reassignment_and_a_stop_that_fails(cluster, faults, tmp_path):
    keys = write_keys(tmp_path, "old", "new")
    flags = (*FLAGS, "--state-dir", tmp_path / "state", "--keys-file", keys)
    with (
        front_end(cluster, *flags) as first,
        front_end(cluster, *flags) as second,
        client(first, "old") as here,
        client(second, "old") as there,
        client(second, "new") as new,
    ):
        run, parked, brief = here.workspace(), here.workspace(), here.workspace(ttl=3600)
        for space in (run, parked, brief):
            space["w"] = [0]
            space.checkpoint()
        handles = [run, there.open_workspace(run.id)]
        for _ in range(3):
            faults.pass_an_hour()
            wait_for_disk(there, run, parked, brief)
            with ThreadPoolExecutor(2) as threads:
                list(threads.map(lambda handle: handle.run(adding_one()), handles))
        assert [handle["w"] for handle in handles] == [[6], [6]]
        assert f"{brief.id} has expired" in first.log + second.log
        assert (run.restore()["version"], handles[1]["w"]) == (1, [0])

        everything = sorted(space.id for space in (run, parked, brief))
        assert reassign(first, "old", "new").json()["workspaces"] == everything
        with pytest.raises(WorkspaceGoneError):
            handles[1]["w"]
        assert list(listed(new)) == everything
        assert [new.open_workspace(key, restore=True)["w"] for key in everything] == [[0]] * 3

        new.open_workspace(run.id)["w"] = [1]
        with faults.disk("full"):
            done = opserve("stop-pool", "--ray-address", cluster.address, env=cluster.environment)
        assert (done.returncode, "not every workspace was saved" in done.stderr) == (1, True)
