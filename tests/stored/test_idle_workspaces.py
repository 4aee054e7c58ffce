"""Only a DELETE removes a checkpoint: not an exception, an idle hour, expiry or lack of room."""

import asyncio
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opserve_client import (
    AsyncClient,
    Client,
    Graph,
    OpserveError,
    VersionConflictError,
    WorkspaceGoneError,
)
from tests.stored.faults import StateFaults, kill_workers
from tests.stored.support import put, stamped_graph
from tests.stored.test_saved_workspaces import KEYS, SAMPLE, TENSORS, client, files_of, serving
from tests.support.server import Server, wait_until
from tests.support.wire import assert_problem
from tests.training.support import bits

KIB = 1 << 10
# Each of the two teams is sure of a quarter of each size, and may take three quarters.
LIMITS = ("--max-stored-bytes", "1MiB", "--max-workspace-bytes", "2MiB", "--max-workspaces", 2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("idle")


@pytest.fixture(scope="module")
def faults(folder):
    return StateFaults(folder / "faults")


@pytest.fixture(scope="module")
def server(folder, faults):
    env = KEYS | faults.environment
    with serving(folder / "state", "--cpu-workers", 1, *LIMITS, env=env) as started:
        yield started


def emptied_after(server, key):
    with client(server, key) as ops:
        yield ops
        for each in ops.workspaces():
            ops.delete_workspace(each["id"])
        assert ops.workspaces() == []


@pytest.fixture
def ops(server):
    yield from emptied_after(server, "sample-key")


@pytest.fixture
def others(server):
    yield from emptied_after(server, "other-key")


def listed(ops):
    return {each["id"]: each for each in ops.workspaces()}


def wait_for_disk(ops, *spaces):
    wait_until(lambda: all(listed(ops)[s.id].get("on_disk") for s in spaces), what="the move")


def holding(ops, kibibytes, **options):
    space = ops.workspace(**options)
    space["w"] = np.ones(kibibytes * KIB, np.uint8)
    return space


def adding_one():
    g = Graph()
    g.keep("w", g.stored("w") + 1)
    return g


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ValueError])
def test_an_exception_deletes_only_a_workspace_with_no_checkpoint(ops, failure):
    with pytest.raises(failure) as raised, ops.workspace() as kept, ops.workspace() as unsaved:  # noqa: PT012
        kept["w"] = [1]
        ops.open_workspace(kept.id).checkpoint()  # which its own handle never hears of
        kept["w"] = unsaved["w"] = [2]
        raise failure
    assert list(listed(ops)) == [kept.id]
    assert (kept["w"], kept.restore()["version"], kept["w"]) == ([2], 1, [1])
    assert kept.id in raised.value.__notes__[0]
    with ops.workspace() as finished:
        finished.checkpoint()
    assert list(listed(ops)) == [kept.id]


def test_a_cancelled_async_block_keeps_its_checkpoint(server, ops):
    async def train(is_saved):
        async with AsyncClient(server.url, api_key="sample-key") as client:  # noqa: SIM117
            async with await client.workspace() as space:
                await space.update(w=[1])
                if is_saved:
                    await space.checkpoint()
                asyncio.current_task().cancel()
                await asyncio.sleep(60)

    for is_saved in (False, True):
        with pytest.raises(asyncio.CancelledError):
            asyncio.run(train(is_saved))
    assert [ops.open_workspace(key)["w"] for key in listed(ops)] == [[1]]


def test_the_restore_that_a_dead_workers_error_offers_works_after_the_block(server, ops, faults):
    with pytest.raises(WorkspaceGoneError) as gone, ops.workspace() as space:  # noqa: PT012
        space["w"] = [1]
        space.checkpoint()
        space["w"] = [2]
        kill_workers(server)
        space["w"] = [3]
    assert gone.value.checkpoint_version == 1
    witness = ops.workspace()
    for _ in range(2):
        witness.describe()
        faults.pass_an_hour()
        wait_for_disk(ops, witness)
    successor = ops.open_workspace(space.id, restore=True)
    assert successor["w"] == [1]
    successor["w"] = [4]
    assert successor.version == space.version
    with pytest.raises(VersionConflictError):  # it must not undo the successor's work
        space.restore()


def test_the_sdk_rolls_back_only_from_a_version_that_it_knows(ops):
    space = ops.workspace()
    space["w"] = [1]
    space.checkpoint()
    space["w"] = [2]
    assert (space.restore()["version"], space["w"]) == (1, [1])
    ops.open_workspace(space.id)["w"] = [3]
    with pytest.raises(VersionConflictError) as conflict:
        space.restore()
    assert space.restore(if_version=conflict.value.version)["version"] == 1


def test_an_idle_hour_changes_nothing_that_a_caller_can_see(server, folder, ops, others, faults):
    run, unsaved = ops.workspace(), ops.workspace()
    run["w"] = [1]
    run.checkpoint()
    run.run(adding_one())
    unsaved.update(TENSORS)
    before = run.describe(), unsaved.describe()
    faults.pass_an_hour()
    wait_until(lambda: server.metric("opserve_workspaces") == 0)
    assert {key: each["lost"] for key, each in listed(ops).items()} == {run.id: 0, unsaved.id: 0}
    wait_for_disk(ops, run, unsaved)
    server.wait_for_log(f"{run.id} has moved to disk")
    with pytest.raises(WorkspaceGoneError):
        others.open_workspace(run.id, restore=True)
    assert listed(ops)[run.id]["on_disk"]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda _: run.describe(), range(4))) == [before[0]] * 4
    assert (bits(unsaved.fetch()), unsaved.describe()) == (bits(TENSORS), before[1])
    assert [len(files_of(folder / "state", each.id)) for each in (run, unsaved)] == [2, 1]
    assert (run["w"], run.restore()["version"], run["w"]) == ([2], 1, [1])


def test_on_disk_it_counts_as_stored_bytes_and_not_as_a_workspace(server, ops, faults):
    first, second = holding(ops, 300), holding(ops, 300)
    assert_problem(server.http.post("/workspaces"), 507, "out_of_memory", "--max-workspaces")
    faults.pass_an_hour()
    wait_for_disk(ops, first, second)
    assert all(each["stored_bytes"] > 300 * KIB for each in listed(ops).values())
    large = stamped_graph(1, 30 * KIB)
    assert_problem(put(server, "large", large), 507, "out_of_memory", "--max-stored-bytes")
    idlest, recent = ops.workspace(), ops.workspace()
    assert first["w"].sum() == 300 * KIB
    assert {key for key, each in listed(ops).items() if each.get("on_disk")} == {
        second.id,
        idlest.id,
    }
    assert_problem(
        server.http.delete(f"/workspaces/{second.id}?if_version=0"), 409, "version_conflict"
    )
    assert server.http.delete(f"/workspaces/{second.id}?if_version=1").status_code == 204
    assert set(listed(ops)) == {first.id, idlest.id, recent.id}
    assert put(server, "large", large).status_code == 201
    server.http.delete("/ops/large")


def test_a_checkpoint_keeps_to_the_stored_bytes_and_to_the_other_teams_part(ops, others):
    saved, refused = holding(ops, 500), holding(ops, 400)
    saved.checkpoint()
    with pytest.raises(OpserveError, match="kept for the other teams") as error:
        refused.checkpoint()
    assert (error.value.status, "checkpoint_version" in refused.describe()) == (507, False)
    holding(others, 480).checkpoint()
    saved["w"] = np.zeros(500 * KIB, np.uint8)
    assert saved.checkpoint()["checkpoint_version"] == 2  # in the old one's place
    saved.close()
    refused.checkpoint()


def test_with_no_room_on_disk_it_stays_in_memory(server, ops, faults):
    """An op's old version would make room, but is not dropped for what can stay where it is."""
    for size in (50 * KIB, 2):
        put(server, "m", stamped_graph(1, size))
    large, small = holding(ops, 500), holding(ops, 1)
    with faults.disk("full"):
        faults.pass_an_hour()
        assert "--max-stored-bytes" in server.wait_for_log(f"{large.id} stays in memory")["message"]
        assert "disk is full" in server.wait_for_log(f"{small.id} stays in memory")["message"]
    faults.pass_an_hour()
    wait_for_disk(ops, small)
    assert (large["w"].sum(), small["w"].sum()) == (500 * KIB, KIB)
    assert server.http.get("/ops/m@1").status_code == 200
    server.http.delete("/ops/m")


def test_with_a_ttl_it_expires_and_its_checkpoint_stays(server, folder, ops, faults):
    saved, unsaved = ops.workspace(ttl=3600), ops.workspace(ttl=3600)
    saved["w"] = [1]
    saved.checkpoint()
    saved["w"] = [2]
    faults.pass_an_hour()
    wait_until(lambda: server.metric("opserve_workspaces") == 0 and unsaved.id not in listed(ops))
    reply = server.http.get(f"/workspaces/{saved.id}")
    assert assert_problem(reply, 404, "unknown_workspace", "expired")["checkpoint_version"] == 1
    assert "can still be restored" in server.wait_for_log(f"{saved.id} has expired")["message"]
    assert "no checkpoint" in server.wait_for_log(f"{unsaved.id} has expired")["message"]
    assert [(key, each["lost"]) for key, each in listed(ops).items()] == [(saved.id, True)]
    assert not files_of(folder / "state", unsaved.id)
    assert ops.open_workspace(saved.id, restore=True)["w"] == [1]


@pytest.mark.slow
def test_a_restore_leaves_the_other_team_its_part_of_memory(server, ops, others, faults):
    expired = holding(ops, 700, ttl=60)
    expired.checkpoint()
    kill_workers(server)
    rival = holding(ops, 1000)
    with pytest.raises(OpserveError, match="kept for the other teams"):
        expired.restore()
    holding(others, 512)
    rival.close()
    assert expired.restore()["bytes"] == 700 * KIB


def test_damage_to_the_idle_version_spares_the_checkpoint(folder, ops, faults):
    space = ops.workspace()
    space["w"] = [1]
    space.checkpoint()
    space["w"] = [2]
    before = set(files_of(folder / "state", space.id))
    faults.pass_an_hour()
    wait_for_disk(ops, space)
    (parked,) = set(files_of(folder / "state", space.id)) - before
    parked.write_bytes(parked.read_bytes()[:-1])
    with pytest.raises(WorkspaceGoneError, match="damaged"):
        space["w"]
    assert (space.restore()["version"], space["w"]) == (1, [1])


@pytest.mark.slow
def test_random_uses_and_idle_hours_match_a_model_that_never_idles(ops, faults):
    """Four workspaces share two places in memory, and an hour may pass during any request."""
    chance, spaces, models = random.Random(0), [], []
    for _ in range(4):
        spaces.append(space := ops.workspace())
        space["w"] = [0]
        space.checkpoint()
        models.append({"now": 0, "saved": 0})
        faults.pass_an_hour()
        wait_for_disk(ops, space)
    for _ in range(400):
        space, model = chance.choice(list(zip(spaces, models, strict=True)))
        match chance.choice(["step", "step", "read", "checkpoint", "restore", "idle"]):
            case "step":
                space.run(adding_one())
                model["now"] += 1
            case "checkpoint":
                space.checkpoint()
                model["saved"] = model["now"]
            case "restore":
                space.restore()
                model["now"] = model["saved"]
            case "idle":
                faults.pass_an_hour()
            case "read":
                assert (space["w"], space.version) == ([model["now"]], model["now"] + 1)
    assert [space["w"] for space in spaces] == [[model["now"]] for model in models]


@pytest.mark.slow
def test_with_no_state_folder_it_expires_with_a_log_line(faults):
    with Server(env=faults.environment) as server, Client(server.url) as ops:
        space = ops.workspace()
        faults.pass_an_hour()
        server.wait_for_log(f"{space.id} has expired")
        assert_problem(server.http.get(f"/workspaces/{space.id}"), 404, "unknown_workspace")


@pytest.mark.slow
def test_an_hour_in_a_record_of_0_3_0_never_expires_even_with_no_room_to_load(tmp_path, faults):
    state, env = shutil.copytree(SAMPLE, tmp_path / "state"), KEYS | faults.environment
    for file in state.glob("*/*/record.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"ttl": 3600.0}))
    with serving(state, "--max-workspace-bytes", 1, env=env) as server, client(server) as ops:
        server.wait_for_log("stays on disk")
        (key,), witness = listed(ops), ops.workspace(ttl=60)
        kill_workers(server)
        wait_until(lambda: faults.pass_an_hour() or not files_of(state, witness.id))
        assert len(files_of(state, "")) == 4
    with serving(state, env=env) as server, client(server) as ops:
        space = ops.open_workspace(key)
        faults.pass_an_hour()
        wait_for_disk(ops, space)
        server.process.kill()
    with serving(state, env=env) as server, client(server) as ops:
        assert listed(ops)[key]["on_disk"]
        assert bits(ops.open_workspace(key).fetch()) == bits(TENSORS)


@pytest.mark.slow
def test_records_that_were_all_unreadable_at_the_start_open_once_they_can_be_read(tmp_path):
    """A folder in a record's place stands for a wrong owner or mode, which root would ignore."""
    state = shutil.copytree(SAMPLE, tmp_path / "state")
    records = {file: file.read_text() for file in state.glob("*/*/record.json")}
    (key,) = (file.parent.name for file, text in records.items() if json.loads(text)["is_clean"])
    for file in records:
        file.unlink()
        file.mkdir()
    with serving(state) as server, client(server) as ops:
        assert_problem(server.http.get(f"/workspaces/{key}"), 503, "unavailable")
        newer = [ops.workspace().id for _ in range(3)]
    for file, text in records.items():
        file.rmdir()
        file.write_text(text)
    with serving(state) as server, client(server) as ops, client(server, "other-key") as others:
        assert set(listed(ops)) == {key, *newer}
        with pytest.raises(WorkspaceGoneError):
            others.open_workspace(key)
        assert bits(ops.open_workspace(key).fetch()) == bits(TENSORS)
        assert set(listed(ops)) == {key, *newer}
