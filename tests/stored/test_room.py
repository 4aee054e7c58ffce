"""What --max-stored-bytes and --max-stored-ops count, and how teams share them."""

import numpy as np
import pytest

from opserve_client import Client, Graph
from tests.stored.support import (
    as_team,
    delete_all,
    keys_file,
    put,
    stamp_of,
    stamped_graph,
    store,
    version_folders,
)
from tests.support.server import Server, wait_until
from tests.support.wire import assert_problem

ANN, BOB = as_team("ann"), as_team("bob")
# Each of the three teams is sure of a sixth of each limit.
LIMIT, MOST_OPS = 1_200_000, 6


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def _module_server(state, tmp_path_factory):
    keys = keys_file(tmp_path_factory.mktemp("keys"), "ann", "bob", "admin")
    limits = ("--max-stored-bytes", LIMIT, "--max-stored-ops", MOST_OPS)
    with Server("--keys-file", keys, "--state-dir", state, "--threads", 1, *limits) as server:
        server.http.headers.update(as_team("admin")["headers"])
        yield server


@pytest.fixture
def keyed(_module_server, state):
    yield _module_server
    delete_all(_module_server)
    wait_until(lambda: not version_folders(state), what="the removal of every version")


def of_size(nbytes, stamp=1):
    return stamped_graph(stamp, nbytes // 8)


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def versions(server, name):
    return len(server.http.get(f"/ops/{name}").json()["versions"])


def test_one_team_cannot_take_every_op(keyed):
    statuses = [put(keyed, f"a{n}", stamped_graph(1), **ANN).status_code for n in range(MOST_OPS)]
    assert statuses == [201] * 4 + [507] * 2
    assert_problem(put(keyed, "a9?base=a0", b"", **ANN), 507, "out_of_memory", "other teams")
    store(keyed, "b", stamped_graph(1), **BOB)
    store(keyed, "c", stamped_graph(1))


@pytest.mark.slow
def test_one_team_cannot_take_every_byte(keyed):
    store(keyed, "a", of_size(780_000), **ANN)
    assert_problem(put(keyed, "more", of_size(40_000), **ANN), 507, "out_of_memory", "other teams")
    store(keyed, "b", of_size(190_000), **BOB)
    store(keyed, "c", of_size(190_000))


def test_old_versions_make_room_only_as_far_as_they_must(keyed):
    for stamp in (1, 2, 3):
        store(keyed, "a", of_size(200_000, stamp), **ANN)
        store(keyed, "b", of_size(40_000, stamp), **BOB)
    assert_problem(put(keyed, "big", of_size(620_000), **ANN), 507, "out_of_memory")
    assert versions(keyed, "a") == 3
    store(keyed, "big", of_size(300_000), **ANN)
    assert (versions(keyed, "a"), versions(keyed, "b")) == (2, 3)
    store(keyed, "c", of_size(380_000))
    assert (versions(keyed, "a"), stamp_of(keyed, "a")) == (1, 3)


@pytest.mark.slow
def test_a_version_that_a_workspace_holds_still_counts(keyed):
    first = store(keyed, "a", of_size(500_000), **ANN)["version"]
    space = keyed.http.post("/workspaces", **ANN).json()["id"]
    assert stamp_of(keyed, f"a@{first}", params={"workspace": space}, **ANN) == 1
    assert_problem(put(keyed, "a", of_size(500_000, 2), **ANN), 507, "out_of_memory")
    keyed.http.delete(f"/workspaces/{space}", **ANN)
    store(keyed, "a", of_size(500_000, 2), **ANN)


@pytest.mark.slow
def test_one_team_cannot_take_every_byte_by_pinning_anothers_versions(keyed):
    space = keyed.http.post("/workspaces", **BOB).json()["id"]
    in_space, pinned, refused = {"params": {"workspace": space}, **BOB}, {}, []
    for stamp in range(1, 15):
        stored = store(keyed, "a", of_size(90_000, stamp), params={"share": True}, **ANN)
        if stamp_of(keyed, spelling := f"a@{stored['version']}", **in_space) == stamp:
            pinned[spelling] = stamp
        else:
            refused.append(
                keyed.http.post(f"/ops/{spelling}", json={"inputs": {"x": 1}}, **in_space)
            )
    assert_problem(refused[0], 507, "out_of_memory", "other teams")
    store(keyed, "c", of_size(150_000))
    assert len(pinned) > 7
    assert {spelling: stamp_of(keyed, spelling, **in_space) for spelling in pinned} == pinned
    keyed.http.delete(f"/workspaces/{space}", **BOB)


def test_packed_weights_take_only_the_room_that_is_spare(keyed, state):
    """The matrix takes 0.44 of the limit, and is packed once for the product and once for its
    gradient."""
    random = np.random.default_rng(0)
    x, w = (random.integers(-3, 4, shape).astype("f4") for shape in ((9, 512), (512, 256)))
    model, step = Graph(), Graph()
    model.output(y=model.matmul(model.input("x"), w))
    given = step.input("x")
    y = step.call("dense", {"x": given})["y"]
    step.output(y=y, slope=step.gradients(y, [given])[0])

    def check():
        assert np.array_equal(ops.call("dense", {"x": x}).outputs["y"], x @ w)
        assert np.array_equal(ops.run(step, {"x": x}).outputs["slope"], np.ones((9, 256)) @ w.T)
        assert bytes_in(state / "ops/versions") <= LIMIT

    with Client(keyed.url, api_key="ann") as ops:
        ops.put("dense", model)
        check()
        assert len(list(state.glob("ops/versions/*/packed/*.safetensors"))) == 1
        store(keyed, "b", of_size(300_000), **BOB)
        check()
    (pid,) = (worker["pid"] for worker in keyed.workers())
    with open(f"/proc/{pid}/maps") as maps:
        wait_until(lambda: maps.seek(0) or "/packed/" not in maps.read(), what="their release")
