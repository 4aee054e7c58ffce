"""Stored ops behind several front ends. tests/pool has them on Ray's workers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.helpers import FLAGS, front_end
from tests.stored.support import (
    X,
    call,
    dense,
    dense_onnx,
    outputs_of,
    put,
    stamp_of,
    stamped_graph,
    store,
    stored_names,
    version_folders,
)
from tests.support.server import wait_until
from tests.support.wire import assert_problem


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def fronts(cluster, state):
    flags = (*FLAGS, "--state-dir", state)
    with front_end(cluster, *flags) as first, front_end(cluster, *flags) as second:
        yield first, second


def test_a_change_through_one_front_end_shows_at_once_through_another(fronts):
    first, second = fronts
    store(first, "m", dense_onnx())
    assert stored_names(second) == ["m"]
    for _ in range(3):
        assert outputs_of(call(second, "m", x=X)) == {"y": dense().tolist()}
    for stamp in (2, 3):
        store(first, "m", stamped_graph(stamp))
        assert outputs_of(call(second, "m", x=X))["by_a"] == (stamp * X).tolist()
    refused = second.http.delete("/ops/m", headers={"authorization": "Bearer second"})
    assert_problem(refused, 404, "unknown_op")
    assert second.http.delete("/ops/m").status_code == 204
    assert_problem(call(first, "m", x=X), 404, "unknown_op")


def test_front_ends_that_race_give_each_version_once(fronts, state):
    def replace_and_call(stamp):
        version = store(fronts[stamp % 2], "raced", stamped_graph(stamp))["version"]
        got = outputs_of(call(fronts[1 - stamp % 2], "raced", x=1))
        assert got["by_a"] == got["by_b"]
        return version, stamp

    with ThreadPoolExecutor(6) as threads:
        stamps = dict(threads.map(replace_and_call, range(30)))
    assert sorted(stamps) == list(range(1, 31))
    for front in fronts:
        assert outputs_of(call(front, "raced@30", x=1))["by_a"] == [stamps[30]] * 2
    wait_until(lambda: len(version_folders(state)) == 5, what="the removal of old versions")
    fronts[0].http.delete("/ops/raced")


def test_a_call_keeps_its_version_while_another_front_end_deletes_it(fronts, state, faults):
    first, second = fronts
    store(first, "held", stamped_graph(4))
    # The call waits to be lowered, so no worker has opened the version's weights yet.
    faults.hold("lower", *(worker["pid"] for worker in second.workers()))
    lowered = faults.calls("lower")
    with ThreadPoolExecutor(1) as threads:
        reply = threads.submit(call, second, "held", x=1)
        try:
            wait_until(lambda: faults.calls("lower") > lowered)
            first.http.delete("/ops/held")
            store(first, "later", stamped_graph(1))  # by when it has let go of the deleted one
        finally:
            faults.release("lower")
    assert outputs_of(reply.result())["by_a"] == [4, 4]
    first.http.delete("/ops/later")
    wait_until(lambda: not version_folders(state), what="the removal of every version")


def test_a_version_that_is_pinned_through_one_front_end_is_kept_by_another(fronts, state):
    first, second = fronts
    pinned = f"base@{store(first, 'base', stamped_graph(1))['fingerprint']}"
    space = first.http.post("/workspaces").json()["id"]
    assert stamp_of(first, pinned, params={"workspace": space}) == 1
    store(second, "base", stamped_graph(2))
    assert first.http.put("/ops/base?base=base@1").json()["versions"] == [1, 2, 3]
    assert stamp_of(second, "base") == 1
    second.http.delete("/ops/base")
    assert [stamp_of(front, pinned, params={"workspace": space}) for front in fronts] == [1, 1]
    second.http.delete(f"/workspaces/{space}")
    assert stamp_of(first, pinned) == 404
    wait_until(lambda: not version_folders(state), what="the removal of every version")
    assert store(first, "base", stamped_graph(4))["version"] == 4
    first.http.delete("/ops/base")


def test_a_put_needs_the_state_folder(cluster, fronts):
    with front_end(cluster, *FLAGS) as without:
        assert_problem(put(without, "m", stamped_graph(1)), 422, "invalid_request", "--state-dir")


def test_a_front_end_with_no_keys_cannot_reach_what_teams_store_later(cluster, fronts, state):
    with front_end(cluster, *FLAGS, "--state-dir", state, env={"OPSERVE_API_KEYS": ""}) as keyless:
        store(fronts[0], "theirs", stamped_graph(1))
        for method, path in (("GET", "/ops/theirs/weights"), ("DELETE", "/ops/theirs")):
            assert_problem(keyless.http.request(method, path), 403, "forbidden", "no API keys")
        assert "theirs" not in keyless.http.get("/metrics").text
        assert call(keyless, "gelu", x=1).status_code == 200
        assert fronts[0].http.delete("/ops/theirs").status_code == 204
