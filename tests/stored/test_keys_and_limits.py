import hashlib

import pytest

from opserve_client import AccessError, Client
from tests.service.space import Space
from tests.stored.support import (
    call,
    delete_all,
    dense_graph,
    outputs_of,
    put,
    stamped_graph,
    store,
    version_folders,
)
from tests.support.server import Server, wait_until
from tests.support.wire import assert_problem

OTHER = {"authorization": "Bearer other-key"}
NOBODY = {"authorization": ""}


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def _module_server(state):
    flags = ("--state-dir", state, "--max-stored-ops", 2, "--max-stored-bytes", 100_000)
    with Server(*flags, "--threads", 1, env={"OPSERVE_API_KEYS": "maker-key,other-key"}) as server:
        yield server


@pytest.fixture
def keyed(_module_server, state):
    yield _module_server
    delete_all(_module_server)
    wait_until(lambda: not version_folders(state), what="the removal of every version")


def test_any_key_may_use_a_shared_op_and_only_its_maker_may_change_it(keyed):
    first = store(keyed, "m", stamped_graph(2), params={"share": True})["version"]
    with Client(keyed.url, api_key="other-key") as other:
        assert other.call("m", {"x": [1, 2]}).outputs["by_a"].tolist() == [2, 4]
        assert other.weights("m")["a"].tolist() == [2, 2]
        with pytest.raises(AccessError, match="made it"):
            other.delete("m")
    assert_problem(put(keyed, "m", stamped_graph(3), headers=OTHER), 403, "forbidden")
    assert store(keyed, "m", stamped_graph(3))["version"] == first + 1


@pytest.mark.parametrize(("first", "second"), [("m", "m_grad"), ("m_grad", "m")])
def test_an_op_and_its_gradients_name_have_one_maker(keyed, first, second):
    store(keyed, first, stamped_graph(2))
    assert_problem(put(keyed, second, stamped_graph(3), headers=OTHER), 409, "name_taken", first)
    assert put(keyed, second, stamped_graph(3)).status_code == 201


def test_another_keys_workspace_cannot_be_stored(keyed):
    space = Space(keyed)
    space.put(secret=[1])
    graph = {"workspace": space.id, "outputs": ["secret"]}
    assert_problem(put(keyed, "m", graph, headers=OTHER), 404, "unknown_workspace")


def test_callers_with_no_key_see_no_stored_op(keyed):
    store(keyed, "private", stamped_graph(2), params={"share": True})
    for path in ("/ops", "/openapi.json"):
        assert "private" in keyed.http.get(path, headers=OTHER).text
        for headers in (NOBODY, {"authorization": "Bearer wrong"}):
            assert "private" not in keyed.http.get(path, headers=headers).raise_for_status().text
    for spelling in ("private", "private@2"):
        assert_problem(keyed.http.get(f"/ops/{spelling}", headers=NOBODY), 404, "unknown_op")
    assert "private" not in keyed.http.get("/ops/privat", headers=NOBODY).text
    for method, path in [
        *((method, "/ops/private") for method in ("POST", "PUT", "DELETE")),
        *(("GET", path) for path in ("/ops/private/weights", "/v2/models/private", "/metrics")),
        ("POST", "/v2/repository/index"),
    ]:
        assert keyed.http.request(method, path, headers=NOBODY).status_code == 401


def test_no_key_is_written_to_the_folder(keyed, state):
    store(keyed, "m", stamped_graph(2))
    written = b"".join(file.read_bytes() for file in state.rglob("*.json"))
    assert b'"maker"' in written
    assert b"maker-key" not in written
    assert hashlib.sha256(b"maker-key").hexdigest().encode() not in written


def test_the_number_of_ops_is_limited(keyed):
    for name in ("a", "b", "b"):
        store(keyed, name, dense_graph())
    assert_problem(put(keyed, "c", dense_graph()), 507, "out_of_memory", "--max-stored-ops")
    keyed.http.delete("/ops/a")
    store(keyed, "c", dense_graph())


def test_their_bytes_are_limited(keyed):
    """A stamped graph holds 8 bytes for each of its size."""
    for stamp in (1, 2):
        store(keyed, "a", stamped_graph(stamp, 8000))
    for name, size in (("a", 13_000), ("b", 5000)):
        refused = put(keyed, name, stamped_graph(3, size))
        assert_problem(refused, 507, "out_of_memory", "--max-stored-bytes")
    assert outputs_of(call(keyed, "a", x=1))["by_a"] == [2] * 8000


def test_a_version_inside_another_op_counts_once_and_for_as_long_as_it_is_there(keyed):
    store(keyed, "inner", stamped_graph(1, 8000))
    node = {"op": "inner", "inputs": {"x": "x"}, "outputs": {"by_a": "y"}}
    store(keyed, "outer", {"arguments": ["x"], "nodes": [node], "outputs": ["y"]})
    keyed.http.delete("/ops/inner")
    assert_problem(put(keyed, "b", stamped_graph(1, 8000)), 507, "out_of_memory")
    keyed.http.delete("/ops/outer")
    store(keyed, "b", stamped_graph(1, 8000))
