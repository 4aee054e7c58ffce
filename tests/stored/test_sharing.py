"""With keys on, a stored op is its team's alone until it is shared."""

import random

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
    stored_names,
    wrapping,
)
from tests.support.server import Server
from tests.support.wire import assert_problem

ANN, BOB, CAT = map(as_team, ("ann", "bob", "cat"))
SHARE = {"params": {"share": True}}


@pytest.fixture(scope="module")
def _module_server(tmp_path_factory):
    keys = keys_file(tmp_path_factory.mktemp("keys"), "ann", "bob", "cat", "admin")
    with Server("--keys-file", keys, "--threads", 1) as server:
        server.http.headers.update(as_team("admin")["headers"])
        yield server


@pytest.fixture
def keyed(_module_server):
    """Its own client is an admin's."""
    yield _module_server
    delete_all(_module_server)


def based(server, name, base, team, **options):
    return server.http.put(f"/ops/{name}", params={"base": base, **options}, **team)


def every_use(server, spelling, space, team):
    """The replies to each way in which a request can name an op."""
    ref, name = {"op": spelling, "ref": "a"}, spelling.partition("@")[0]
    tensor = {"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}
    requests = [
        ("GET", f"/ops/{spelling}", None),
        ("GET", f"/ops/{spelling}/weights", None),
        ("POST", f"/ops/{spelling}", {"inputs": {"x": 1}}),
        ("POST", f"/ops/{name}_grad", {"inputs": {"x": 1, "by_a_grad": [1, 1]}}),
        ("POST", "/ops/relu", {"inputs": {"x": ref}}),
        (
            "POST",
            "/graph",
            {"inputs": {"x": 1}, "nodes": wrapping(spelling)["nodes"], "outputs": []},
        ),
        ("POST", "/graph", {"inputs": {"w": ref}, "outputs": ["w"]}),
        ("POST", f"/workspaces/{space}/tensors", {"inputs": {"w": ref}}),
        ("PUT", "/ops/copy", wrapping(spelling)),
        ("PUT", "/ops/copy", {"inputs": {"w": ref}, "outputs": ["w"]}),
        ("PUT", f"/ops/copy?base={spelling}", None),
        *(("GET", f"/v2/models/{name}{end}", None) for end in ("", "/ready", "/config")),
        ("POST", f"/v2/models/{name}/infer", {"inputs": [tensor]}),
    ]
    return [server.http.request(method, path, json=body, **team) for method, path, body in requests]


def test_to_other_teams_an_op_is_as_if_it_did_not_exist(keyed):
    own, other = (keyed.http.post("/workspaces", **team).json()["id"] for team in (ANN, BOB))

    def seen_by_other(spellings):
        replies = [r for each in spellings for r in every_use(keyed, each, other, BOB)]
        replies += [keyed.http.get(path, **BOB) for path in ("/ops", "/openapi.json", "/ops/secre")]
        replies += [keyed.http.post("/v2/repository/index", **BOB)]
        return [
            (r.status_code, r.text) for r in (*replies, keyed.http.delete("/ops/secret", **BOB))
        ]

    made = store(keyed, "secret", stamped_graph(2), **ANN)
    spellings = ["secret", "secret@1", "secret@9", f"secret@{made['fingerprint']}"]
    for _ in range(3):  # which fills the cache of prepared calls
        assert all(reply.is_success for reply in every_use(keyed, "secret", own, ANN))
    assert (made["share"], stored_names(keyed)) == (False, ["copy", "secret"])
    keyed.http.delete("/ops/copy")
    assert stamp_of(keyed, "secret", **ANN) == 2
    while_it_exists = seen_by_other(spellings)
    assert stamp_of(keyed, "secret", **BOB) == 404
    for spelling in spellings:
        assert_problem(put(keyed, spelling, stamped_graph(3), **BOB), 409, "name_taken")
    keyed.http.delete("/ops/secret", **ANN).raise_for_status()
    assert while_it_exists == seen_by_other(spellings)


def test_a_workspaces_weights_are_published_to_its_team_unless_shared(keyed):
    g = Graph()
    g.output(y=g.multiply(g.input("x"), g.stored("w")))
    with Client(keyed.url, api_key="ann") as ann, ann.workspace() as space:
        space["w"] = [1.5]
        space.put("tuned", g)
        assert_problem(keyed.http.get("/ops/tuned/weights", **BOB), 404, "unknown_op")
        space.put("tuned", g, share=True)
        assert space.put("tuned", g)["share"] is True
    with Client(keyed.url, api_key="bob") as bob:
        assert bob.weights("tuned")["w"].tolist() == [1.5]
        assert bob.describe("tuned")["versions"] == [2, 3]


def test_sharing_can_be_taken_back(keyed, opserve, monkeypatch):
    first = store(keyed, "lent", stamped_graph(1), **ANN, **SHARE)["version"]
    assert [stamp_of(keyed, "lent", **BOB) for _ in range(3)] == [1] * 3
    store(keyed, "bobs", wrapping("lent"), **BOB)
    monkeypatch.setenv("OPSERVE_API_KEY", "ann")
    opserve.succeeds(f"put lent --base lent --no-share --url {keyed.url}")
    assert [stamp_of(keyed, name, **BOB) for name in ("lent", f"lent@{first}")] == [404, 404]
    assert stamp_of(keyed, "bobs", **BOB) == 1
    assert_problem(based(keyed, "bobs", "bobs", BOB, share=True), 403, "forbidden", "no longer")
    assert based(keyed, "alias", f"lent@{first}", ANN).json()["share"] is False
    keyed.http.delete("/ops/lent", **ANN)
    assert stamp_of(keyed, f"lent@{first}", **CAT) == 404


def test_a_shared_op_reveals_a_private_one_only_if_its_owner_says_so(keyed):
    store(keyed, "front", stamped_graph(1), **ANN, **SHARE)
    back = store(keyed, "back", stamped_graph(2), **ANN)
    assert_problem(put(keyed, "front", wrapping("back"), **ANN), 422, "invalid_request", "private")
    assert_problem(based(keyed, "front", "back", {}), 422, "invalid_request", "private")
    assert stamp_of(keyed, "front", **BOB) == 1
    store(keyed, "front", wrapping("back"), **ANN, **SHARE)
    assert store(keyed, "front", wrapping("back"), **ANN)["uses"] == [f"back@{back['version']}"]
    store(keyed, "bobs", wrapping("front"), **BOB, **SHARE)
    based(keyed, "twin", "front", BOB).raise_for_status()
    assert [stamp_of(keyed, name, **CAT) for name in ("front", "bobs", "twin")] == [2] * 3
    assert keyed.http.get("/ops/twin", **BOB).json()["uses"] == []
    for pin in (back["version"], back["fingerprint"]):
        assert keyed.http.get(f"/ops/back@{pin}/weights", **BOB).status_code == 404


def test_a_second_name_for_a_shared_op_does_not_share_the_teams_own_weights(keyed):
    store(keyed, "public", stamped_graph(1), **ANN, **SHARE)
    store(keyed, "secret", stamped_graph(2), **BOB)
    for name in ("closed", "opened"):
        assert based(keyed, name, "public", BOB).json()["share"] is True
        based(keyed, name, name, BOB, batch=False).raise_for_status()
        for reply in (put(keyed, name, stamped_graph(3), **BOB), based(keyed, name, "secret", BOB)):
            assert_problem(reply, 422, "invalid_request", "share=true")
    store(keyed, "closed", stamped_graph(3), params={"share": False}, **BOB)
    store(keyed, "opened", stamped_graph(3), **BOB, **SHARE)
    for name in ("closed", "opened"):
        store(keyed, name, stamped_graph(4), **BOB)
    assert [stamp_of(keyed, name, **CAT) for name in ("closed", "opened")] == [404, 4]


def test_another_teams_run_goes_on_whatever_becomes_of_its_base(keyed):
    pinned = f"base@{store(keyed, 'base', stamped_graph(1), **ANN, **SHARE)['fingerprint']}"
    space = keyed.http.post("/workspaces", **BOB).json()["id"]
    assert stamp_of(keyed, pinned, params={"workspace": space}, **BOB) == 1
    store(keyed, "base", stamped_graph(2), params={"share": False}, **ANN)
    assert [stamp_of(keyed, pinned, **team) for team in (BOB, CAT)] == [1, 404]
    keyed.http.delete("/ops/base", **ANN)
    store(keyed, "base", stamped_graph(3), **CAT)
    assert [stamp_of(keyed, pinned, **team) for team in (BOB, CAT)] == [1, 409]
    assert stamp_of(keyed, "base", **BOB) == 404
    assert stamp_of(keyed, store(keyed, "mine", wrapping(pinned), **BOB)["name"], **BOB) == 1
    keyed.http.delete(f"/workspaces/{space}", **BOB)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_a_pin_has_one_answer_and_only_for_those_who_may_have_it(keyed, seed):
    """Two teams store, roll back, pin and delete two names at random."""
    chance, teams = random.Random(seed), {"ann": ANN, "bob": BOB}
    spaces = {name: keyed.http.post("/workspaces", **t).json()["id"] for name, t in teams.items()}
    made, held = {}, set()  # each version's stamp, maker and `share`; and each team's pins
    for step in range(1, 81):
        name, who = f"{chance.choice('pq')}{seed}", chance.choice(list(teams))
        team, act, earlier = teams[who], chance.random(), chance.choice([*made] or [name])
        options = chance.choice([{}, {}, {"share": True}, {"share": False}])
        reply, stamp = None, step
        if act < 0.45:
            reply = put(keyed, name, stamped_graph(stamp), params=options, **team)
        elif act < 0.65 and made:
            reply, stamp = based(keyed, name, earlier, team, **options), made[earlier][0]
        elif act < 0.8:
            keyed.http.delete(f"/ops/{name}", **team)
        elif stamp_of(keyed, earlier, params={"workspace": spaces[who]}, **team) < 400:
            held.add((who, earlier))
        if reply is not None and reply.is_success:
            spelling = f"{name}@{reply.json()['version']}"
            assert spelling not in made
            made[spelling] = stamp, who, reply.json()["share"]
            assert stamp_of(keyed, spelling, **team) == stamp
        assert reply is None or reply.status_code < 500
        for spelling in chance.sample([*made], min(2, len(made))):
            stamp, maker, is_shared = made[spelling]
            allowed = {404, 409} | ({stamp} if is_shared or maker == who else set())
            got = stamp_of(keyed, spelling, **team)
            assert got == stamp if (who, spelling) in held else got in allowed
    assert len(made) > 10
    assert held
    for who, spelling in held:
        assert stamp_of(keyed, spelling, **teams[who]) == made[spelling][0]
    for space in spaces.values():
        keyed.http.delete(f"/workspaces/{space}")
