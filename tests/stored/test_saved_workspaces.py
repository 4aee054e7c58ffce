"""Workspaces in --state-dir, through clean stops, kills, damage and expiry."""

import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from bench import crashes
from opserve.state.saved_workspaces import SavedWorkspaces
from opserve_client import Client, OpserveError, WorkspaceGoneError
from tests.stored.faults import StateFaults
from tests.stored.support import outputs_of
from tests.support.server import OPSERVE, ROOT, Server, clean_environment, wait_until
from tests.support.wire import assert_problem
from tests.training import support as training
from tests.training.support import bits

HERE = Path(__file__).parent
# Release 0.3.0 wrote this folder. Every later release must open it, so it is never written again.
SAMPLE = HERE / "format_1_workspaces"
KEYS = {"OPSERVE_API_KEYS": "sample-key,other-key"}
TEAM_KEYS = '[search]\nkey = "any key will do"\n'
TENSORS = {
    **{name: np.array([[1, 0, 2]], name) for name in ("float16", "float64", "uint8", "bool")},
    "bfloat16": np.array([-0.0, np.inf, 3], ml_dtypes.bfloat16),
    "float32": np.float32([np.nan, 1e-45]),
    "int32": np.int32(-7),
    "int64": np.zeros((0, 3), np.int64),
    "__metadata__": np.float32([5]),
}


def serving(state, *flags, env=KEYS):
    return Server("--state-dir", state, "--threads", 1, *flags, env=env)


def client(server, key="sample-key"):
    return Client(server.url, api_key=key)


def files_of(state, workspace_id):
    return sorted(state.glob(f"workspaces/{workspace_id}*/*"))


def test_the_first_formats_workspaces_open(tmp_path):
    """One key's was saved by a clean stop. A team's was lost after its checkpoint."""
    state = shutil.copytree(SAMPLE, tmp_path / "state")
    (tmp_path / "keys.toml").write_text(TEAM_KEYS)
    with serving(state, "--keys-file", tmp_path / "keys.toml") as server:
        with client(server) as ops:
            (listed,) = ops.workspaces()
            assert (listed["version"], listed["ttl"], listed["lost"]) == (2, 600, False)
            assert bits(ops.open_workspace(listed["id"]).fetch()) == bits(TENSORS)
        with client(server, "any key will do") as ops:
            (listed,) = ops.workspaces()
            with pytest.raises(WorkspaceGoneError) as gone:
                ops.open_workspace(listed["id"])
            assert gone.value.checkpoint_version == 1
            assert ops.open_workspace(listed["id"], restore=True)["w"].tolist() == [1, 2]
        assert server.http.get(
            "/workspaces", headers={"authorization": "Bearer other-key"}
        ).json() == {"workspaces": []}


@pytest.mark.slow
def test_a_clean_stop_keeps_every_workspace_and_damage_costs_only_its_own(tmp_path):
    batches = training.BATCHES[:6]
    with serving(tmp_path) as server, client(server) as ops:
        training.put_mlp(ops)
        with ops.workspace() as deleted:
            trainer = training.trainer_in(ops, deleted, training.loss_with_dropout)
            training.losses(trainer, batches)
            trained = bits(deleted.fetch())
            deleted.checkpoint()
        run, plain, empty, *damaged = (ops.workspace(ttl=500) for _ in range(7))
        training.losses(training.trainer_in(ops, run, training.loss_with_dropout), batches[:3])
        for space in (plain, *damaged):
            space.update(TENSORS)
        before = [space.describe() for space in (run, plain, empty)]
        expired = ops.workspace(ttl=0.3)
        wait_until(lambda: not files_of(tmp_path, expired.id), what="expiry")
        assert not files_of(tmp_path, deleted.id)

    flipped, cut, garbled, missing = (
        {file.suffix: file for file in files_of(tmp_path, space.id)} for space in damaged
    )
    data = flipped[".safetensors"].read_bytes()
    flipped[".safetensors"].write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    cut[".safetensors"].write_bytes(data[:20])
    garbled[".json"].write_text("{")
    missing[".json"].unlink()

    with serving(tmp_path, "--cpu-workers", 2) as server, client(server) as ops:
        for described in before:
            now = ops.open_workspace(described["id"]).describe()
            assert now == {**described, "checkpoint_version": described["version"]}
        assert bits(ops.open_workspace(plain.id).fetch()) == bits(TENSORS)
        run = ops.open_workspace(run.id)
        training.losses(training.trainer_in(ops, run, training.loss_with_dropout), batches[3:])
        assert bits(run.fetch()) == trained
        for space in damaged:
            reply = server.http.get(f"/workspaces/{space.id}")
            assert_problem(reply, 410, "workspace_lost", "damaged")
            assert str(tmp_path) not in reply.text
            assert server.wait_for_log(f"damaged/{space.id}")["level"] == "error"
            assert list((tmp_path / "damaged" / space.id).iterdir())
        for space in (deleted, expired):
            assert_problem(server.http.get(f"/workspaces/{space.id}"), 404, "unknown_workspace")


@pytest.mark.slow
def test_a_record_that_cannot_be_read_costs_only_its_own_workspace(tmp_path):
    """A folder in the record's place stands for a wrong owner or mode, which root would ignore."""
    state = shutil.copytree(SAMPLE, tmp_path / "state")
    records = {json.loads(r.read_text())["is_clean"]: r for r in state.glob("*/*/record.json")}
    records[False].unlink()
    records[False].mkdir()
    with serving(state) as server, client(server) as ops:
        (listed,) = ops.workspaces()
        assert bits(ops.open_workspace(listed["id"]).fetch()) == bits(TENSORS)
        assert server.wait_for_log(records[False].parent.name)["level"] == "error"
    assert len(files_of(state, records[False].parent.name)) == 2


@pytest.mark.slow
def test_a_restore_keeps_to_the_teams_quota(tmp_path):
    def restore(space, **query):
        return server.http.post(f"/workspaces/{space.id}/restore", params=query).status_code

    (tmp_path / "keys.toml").write_text('[a]\nkey = "sample-key"\nworkspace_bytes = "3MiB"')
    flags = "--keys-file", tmp_path / "keys.toml"
    with serving(tmp_path / "state", *flags) as server, client(server) as ops:
        spaces = [ops.workspace() for _ in range(3)]
        for space in spaces:
            space["w"] = np.ones(2 << 20, np.uint8)
            space.checkpoint()
            space.remove("w")
        assert [restore(space, if_version=2) for space in spaces] == [200, 507, 507]
        os.kill(server.workers()[0]["pid"], signal.SIGKILL)
        wait_until(lambda: server.workers()[0]["restarts"])
        with ThreadPoolExecutor(3) as threads:
            assert sorted(threads.map(restore, spaces)) == [200, 507, 507]


@pytest.mark.slow
def test_after_a_kill_even_a_cleanly_saved_workspace_waits_for_a_restore(tmp_path):
    with serving(tmp_path) as server, client(server) as ops:
        kept, deleted = ops.workspace(), ops.workspace()
        kept["w"] = [1]
    with serving(tmp_path) as server, client(server) as ops:
        ops.open_workspace(kept.id)["w"] = [2]
        unsaved, brief, _ = ops.workspace(), ops.workspace(ttl=600), ops.workspace(ttl=600)
        brief.checkpoint()
        server.process.kill()
    faults = StateFaults(tmp_path / "faults")
    with serving(tmp_path, env=KEYS | faults.environment) as server, client(server) as ops:
        lost = server.http.get(f"/workspaces/{kept.id}")
        assert (lost.status_code, lost.json()["checkpoint_version"]) == (410, 1)
        lost = server.http.get(f"/workspaces/{unsaved.id}")
        assert (lost.status_code, "checkpoint_version" in lost.json()) == (410, False)
        assert ops.open_workspace(kept.id, restore=True)["w"] == [1]
        assert server.http.delete(f"/workspaces/{deleted.id}").status_code == 204
        assert server.http.delete(f"/workspaces/{unsaved.id}").status_code == 410
        faults.pass_an_hour()
        server.wait_for_log(f"{brief.id} has expired")
        left = {kept.id, brief.id}
        wait_until(lambda: set(os.listdir(tmp_path / "workspaces")) == left, what="expiry")
        assert ops.open_workspace(brief.id, restore=True).version == 0


@pytest.mark.slow
def test_a_workspace_that_no_longer_fits_stays_on_disk(tmp_path):
    with serving(tmp_path) as server, client(server) as ops:
        space, restored, unwanted = spaces = [ops.workspace(ttl=5400) for _ in range(3)]
        for each in spaces:
            each["w"] = np.ones(1000, np.float32)
    faults = StateFaults(tmp_path / "faults")
    with serving(tmp_path, "--max-workspace-bytes", 100, env=KEYS | faults.environment) as server:

        def ask():
            assert_problem(server.http.get(f"/workspaces/{space.id}"), 507, "out_of_memory")
            reply = server.http.post(f"/workspaces/{restored.id}/restore")
            assert_problem(reply, 507, "out_of_memory")

        for _ in range(2):
            ask()
            faults.pass_an_hour()
        server.wait_for_log(f"{unwanted.id} has expired")
        ask()
        server.wait_for_log("stays on disk")
    with serving(tmp_path) as server, client(server) as ops:
        for each in (space, restored):
            assert ops.open_workspace(each.id)["w"].sum() == 1000
        assert_problem(server.http.get(f"/workspaces/{unwanted.id}"), 404, "unknown_workspace")
        assert ops.open_workspace(unwanted.id, restore=True)["w"].sum() == 1000


@pytest.mark.slow
def test_a_checkpoint_that_the_disk_refuses_keeps_the_last_one(tmp_path):
    limit = "import os, resource as r, sys; r.setrlimit(r.RLIMIT_FSIZE, (1 << 20, 1 << 20)); "
    prefix = [sys.executable, "-c", limit + "os.execv(sys.argv[1], sys.argv[1:])"]
    with Server("--state-dir", tmp_path, prefix=prefix) as server, Client(server.url) as ops:
        space = ops.workspace()
        space["w"] = [1]
        space.checkpoint()
        for name in "abc":
            space[name] = np.ones(1 << 19, np.uint8)
        with pytest.raises(OpserveError, match="disk is full") as error:
            space.checkpoint()
        assert (error.value.status, len(files_of(tmp_path, space.id))) == (507, 2)
        server.process.terminate()
        assert server.process.wait() == 1
        assert "was not saved" in server.log
    with serving(tmp_path, env={}) as server:
        assert server.http.post(f"/workspaces/{space.id}/restore").json()["version"] == 1
        reply = server.http.get(f"/workspaces/{space.id}/tensors?encoding=list")
        assert outputs_of(reply) == {"w": [1]}


@pytest.mark.slow
def test_a_kill_before_any_change_to_a_file_leaves_a_whole_checkpoint(tmp_path):
    state, copies = tmp_path / "state", tmp_path / "copies"
    path = os.pathsep.join([str(HERE / "site"), str(ROOT)])
    watching = {"WATCHED_FOLDER": str(state), "COPIES_FOLDER": str(copies), "PYTHONPATH": path}
    with serving(state, env=watching) as server, Client(server.url) as ops:
        space = ops.workspace()
        for version in (1, 2, 3):
            space.update({"a": [version] * 3, "b": [version]})
            space.checkpoint()
        server.http.delete(f"/workspaces/{space.id}")
    versions = []
    for copy in sorted(copies.iterdir()):
        saved = SavedWorkspaces(copy)
        assert saved.clear_unfinished() == []
        if (record := saved.read(space.id)) and record.checkpoint:
            saved.clear_leftovers(space.id, record.home)
            written = json.loads((copy / "workspaces" / space.id / "record.json").read_text())
            versions.append(version := written["checkpoint"]["version"])
            (file,) = copy.glob("workspaces/*/*.safetensors")
            tensors = safetensors.numpy.load_file(file)
            assert (tensors["a"].tolist(), tensors["b"].tolist()) == ([version] * 3, [version])
            assert saved.open(record)[0].version == version
    assert (sorted(versions), set(versions)) == (versions, {1, 2, 3})


@pytest.mark.slow
def test_kills_at_random_moments_lose_nothing_that_was_acknowledged(tmp_path):
    counts = crashes.crash(tmp_path, kills=8, kills_a_start=4)
    assert (counts["kills"], counts["wrong"], counts["stray"]) == (8, 0, 0)
    assert counts["writes"] > 3


@pytest.mark.slow
def test_a_stop_while_the_start_loads_workspaces_is_clean(tmp_path):
    """Loading waits for the folder's lock, which this holds until the signal has been sent."""
    state = shutil.copytree(SAMPLE, tmp_path / "state")
    (record,) = (r for r in state.glob("*/*/record.json") if json.loads(r.read_text())["is_clean"])
    command = [*OPSERVE, "serve", "--port", "0", "--device", "cpu", "--state-dir", state]
    with (state / "workspaces.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = subprocess.Popen(command, env=clean_environment(**KEYS))
        try:
            waiting = re.compile(rf"-> FLOCK +\w+ +WRITE +{process.pid} ")
            wait_until(lambda: waiting.search(Path("/proc/locks").read_text()), 120)
            process.terminate()
            lock.close()
            assert process.wait(20) == 130
        finally:
            process.kill()
    assert json.loads(record.read_text())["is_clean"]
