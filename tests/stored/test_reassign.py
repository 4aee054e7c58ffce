"""`opserve reassign`: what a departed team owned can be found, and given to another."""

import shutil
import signal

import pytest

from opserve.cli.main import main
from opserve_client import Client, WorkspaceGoneError
from tests.stored.faults import StateFaults, kill_workers
from tests.stored.support import dense_onnx, stamped_graph, store
from tests.stored.test_idle_workspaces import listed, wait_for_disk
from tests.stored.test_saved_workspaces import HERE, KEYS, SAMPLE, TENSORS, client, serving
from tests.support.server import wait_until
from tests.support.wire import assert_problem
from tests.training.support import bits

ADMIN = '[admin]\nkey = "admin"\nadmin = true\n'


def as_team(key):
    return {"headers": {"authorization": f"Bearer {key}"}}


def write_keys(folder, *names):
    (file := folder / "keys.toml").write_text(
        ADMIN + "".join(f'[{n}]\nkey = "{n}"\n' for n in names)
    )
    return file


def reassign(server, old, new, key="admin"):
    return server.http.post("/owners/reassign", json={"old": old, "new": new}, **as_team(key))


def owners(server):
    found = server.http.get("/owners", **as_team("admin")).json()["owners"]
    return {each["name"]: (each["has_key"], each["ops"], len(each["workspaces"])) for each in found}


@pytest.mark.slow
def test_a_renamed_team_gets_back_all_that_it_had_under_the_same_ids(tmp_path, capsys, monkeypatch):
    faults, keys = StateFaults(tmp_path / "faults"), write_keys(tmp_path, "old", "other")
    flags = "--keys-file", keys, "--cpu-workers", 1
    with (
        serving(tmp_path / "state", *flags, env=KEYS | faults.environment) as server,
        client(server, "old") as old,
        client(server, "new") as new,
        client(server, "other") as other,
    ):
        for team in ("old", "other"):
            store(server, f"of_{team}", stamped_graph(1), **as_team(team))
        lost, parked = old.workspace(), old.workspace()
        lost["w"], parked["w"] = [1], [2]
        lost.checkpoint()
        faults.pass_an_hour()
        wait_for_disk(old, lost, parked)
        lost["w"] = [0]
        kill_workers(server)
        live, kept = old.workspace(), other.workspace()
        live["w"] = [3]
        assert_problem(reassign(server, "old", "other", key="other"), 403, "forbidden", "admin")
        assert_problem(server.http.get("/owners", **as_team("old")), 403, "forbidden", "admin")
        assert_problem(reassign(server, "old", "admin"), 403, "forbidden", "has a key")
        assert_problem(reassign(server, "old", "new"), 422, "invalid_request", "'new'")
        assert_problem(reassign(server, "odl", "other"), 404, "not_found", "'old'")

        write_keys(tmp_path, "new", "other")
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: server.http.get("/workspaces", **as_team("new")).is_success)
        assert owners(server) == {"old": (False, ["of_old"], 3), "other": (True, ["of_other"], 1)}
        monkeypatch.setenv("OPSERVE_API_KEY", "admin")
        for words, line in ([], "old no op:of_old"), (["old", "new"], "new yes op:of_old"):
            assert main(["reassign", *words, "--url", server.url]) == 0
            assert line in [" ".join(each.split()) for each in capsys.readouterr().out.splitlines()]
        assert owners(server) == {"new": (True, ["of_old"], 3), "other": (True, ["of_other"], 1)}

        write_keys(tmp_path, "new", "other", "old")  # a later team that takes the name gets nothing
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: server.http.get("/workspaces", **as_team("old")).is_success)
        for space in (lost, parked, live):
            for attempt in (space.describe, space.restore, space.checkpoint, space.fetch):
                with pytest.raises(WorkspaceGoneError, match="never made"):
                    attempt()
            space.close()
        assert (old.workspaces(), list(listed(other))) == ([], [kept.id])
        assert server.http.get("/ops/of_old", **as_team("old")).status_code == 404
        spaces = [new.open_workspace(each.id, restore=True) for each in (lost, parked, live)]
        assert [space["w"] for space in spaces] == [[1], [2], [3]]
        assert server.http.delete("/ops/of_old", **as_team("new")).status_code == 204


@pytest.mark.slow
def test_what_keys_off_and_a_changed_key_left_has_a_name_and_stays_given(tmp_path):
    state, keys = tmp_path / "state", write_keys(tmp_path, "search")
    (model := tmp_path / "m.onnx").write_bytes(dense_onnx().SerializeToString())
    with serving(state, "--op", f"given={model}", env={}) as server, Client(server.url) as ops:
        store(server, "open", stamped_graph(1))
        (anyones := ops.workspace())["w"] = [1]
    with serving(state, env={"OPSERVE_API_KEYS": "before"}) as server:
        store(server, "keyed", stamped_graph(2))
        with client(server, "before") as ops:
            (keyed := ops.workspace())["w"] = [2]
    after = {"OPSERVE_API_KEYS": "after"}
    with serving(state, "--keys-file", keys, env=after) as server:
        had = {"(no team)": (False, ["open"], 1), "(former key 1)": (False, ["keyed"], 1)}
        assert owners(server) == had
        given = reassign(server, "(former key 1)", "(key 1)").json()
        assert given == {"ops": ["keyed"], "workspaces": [keyed.id]}
        given = reassign(server, "(no team)", "search").json()
        assert given == {"ops": ["open"], "workspaces": [anyones.id]}
    with serving(state, "--keys-file", keys, env=after) as server:
        for key, space, op, value in ("after", keyed, "keyed", 2), ("search", anyones, "open", 1):
            with client(server, key) as ops:
                assert ops.open_workspace(space.id)["w"] == [value]
                ops.delete(op)
        assert_problem(server.http.delete("/ops/given", **as_team("search")), 403, "forbidden")


@pytest.mark.slow
def test_what_0_3_0_stored_can_be_given_though_no_key_of_then_is_left(tmp_path):
    state = shutil.copytree(HERE / "format_1", tmp_path / "state")
    shutil.copytree(SAMPLE / "workspaces", state / "workspaces")
    with serving(state, "--keys-file", write_keys(tmp_path, "a", "b"), env={}) as server:
        assert owners(server) == {
            "(former key 1)": (False, [], 1),
            "(unknown)": (False, ["Noisy.v2", "dense", "twice"], 0),
            "search": (False, [], 1),
        }
        assert reassign(server, "op:twice", "b").json() == {"ops": ["twice"], "workspaces": []}
        assert reassign(server, "(unknown)", "a").json()["ops"] == ["Noisy.v2", "dense"]
        (clean,) = reassign(server, "(former key 1)", "a").json()["workspaces"]
        (lost,) = reassign(server, "search", "a").json()["workspaces"]
        assert reassign(server, f"workspace:{lost}", "b").json() == {
            "ops": [],
            "workspaces": [lost],
        }
        with client(server, "a") as a, client(server, "b") as b:
            assert bits(a.open_workspace(clean).fetch()) == bits(TENSORS)
            assert b.open_workspace(lost, restore=True)["w"].tolist() == [1, 2]
        assert_problem(server.http.delete("/ops/twice", **as_team("a")), 403, "forbidden")
        assert server.http.delete("/ops/twice", **as_team("b")).status_code == 204
