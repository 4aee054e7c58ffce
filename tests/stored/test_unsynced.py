"""A disk that fails at the worst moment: after a record's rename, or during a stop."""

import pytest

from opserve_client import Client, OpserveError
from tests.stored.faults import StateFaults, kill_workers
from tests.stored.support import call, outputs_of, put, stamped_graph, store, version_folders
from tests.stored.test_saved_workspaces import files_of, serving
from tests.support.server import wait_until
from tests.support.wire import assert_problem


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return StateFaults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def server(state, faults):
    with serving(
        state, "--cpu-workers", 1, "--keep-versions", 1, env=faults.environment
    ) as started:
        yield started


def test_a_checkpoint_that_may_not_last_says_so_and_keeps_the_older_file(server, state, faults):
    with Client(server.url) as ops:
        space = ops.workspace()
        space["w"] = [1]
        space.checkpoint()
        before = files_of(state, space.id)
        space["w"] = [2]
        with faults.disk("unsynced"), pytest.raises(OpserveError) as error:
            space.checkpoint()
        assert set(before) < set(files_of(state, space.id))
        assert (error.value.status, error.value.code) == (500, "not_durable")
        assert space.describe()["checkpoint_version"] == 2
        space.checkpoint()
        assert len(files_of(state, space.id)) == 2
        with faults.disk("unsynced"):
            assert_problem(server.http.delete(f"/workspaces/{space.id}"), 500, "not_durable")
        assert ops.workspaces() == []


def test_a_put_that_may_not_last_says_so_and_keeps_the_older_files(server, state, faults):
    store(server, "m", stamped_graph(1))
    before = version_folders(state)
    with faults.disk("unsynced"):
        assert_problem(put(server, "m", stamped_graph(2)), 500, "not_durable", "was made")
        assert outputs_of(call(server, "m", x=[1, 1]))["by_a"] == [2, 2]
        assert_problem(server.http.delete("/ops/m"), 500, "not_durable", "was made")
        assert_problem(call(server, "m", x=[1, 1]), 404, "unknown_op")
        assert set(before) < set(version_folders(state))


@pytest.mark.slow
def test_a_mount_that_cannot_sync_a_folder_serves_like_any_other(tmp_path, faults):
    with (
        faults.disk("no-folder-sync"),
        serving(tmp_path, env=faults.environment) as server,
        Client(server.url) as ops,
    ):
        store(server, "m", stamped_graph(1))
        space = ops.workspace()
        for value in (1, 2):
            space["w"] = [value]
            space.checkpoint()
        assert len(files_of(tmp_path, space.id)) == 2
        kill_workers(server)
        assert (space.restore()["version"], space["w"]) == (2, [2])
        server.process.terminate()
        assert server.process.wait() == 0


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["full", "unsynced", "die-saving"])
def test_a_stop_that_cannot_save_exits_with_1(tmp_path, faults, fault):
    with serving(tmp_path, env=faults.environment) as server, Client(server.url) as ops:
        ops.workspace()["w"] = [1]
        with faults.disk(fault):
            server.process.terminate()
            assert server.process.wait() == 1
        wait_until(lambda: "not every workspace was saved" in server.log)
