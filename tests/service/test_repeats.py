"""A call that the service has seen before takes a shorter path, and must not show it."""

import numpy as np
import pytest

from opserve.workspaces.registry import MAX_REMEMBERED
from opserve_client import Client, Graph
from tests.pool.faults import Faults
from tests.service.space import ADD_ONE, Space
from tests.support.server import Server
from tests.support.wire import assert_problem, post_table, read_whole, whole_table

TIMES = range(5)
PRODUCT = {"op": "multiply", "inputs": {"x": "x", "y": "w"}, "outputs": {"out": "y"}}


def test_each_repeat_of_a_graph_reads_its_own_tensors(server):
    for n in TIMES:
        arrays = {"x": np.full(3, n, "f4"), "w": np.array([1, 2, 3], "f4")}
        table = whole_table(arrays, nodes=[PRODUCT], outputs=["y", "x"])
        got, fields = read_whole(post_table(server, "/graph", table))
        assert (got["y"].tolist(), got["x"].tolist()) == ([n, 2 * n, 3 * n], [n] * 3)
        assert fields == {"attrs": [{}], "device": "cpu", "backend": "llvm"}


def test_fields_of_one_length_are_not_taken_for_each_other(server):
    for scale in [*range(1, 10), *range(1, 10), 1, 1, 2]:
        table = whole_table({"x": np.ones(2, "f4")}, attrs={"scale": scale})
        assert read_whole(post_table(server, "/ops/scale", table))[0]["out"].tolist() == [scale] * 2


def test_a_node_is_not_taken_for_one_that_python_calls_equal(server):
    def run(**attrs):
        nodes = [{**ADD_ONE, "attrs": attrs}]
        return server.http.post(
            "/graph", json={"inputs": {"w": [1]}, "nodes": nodes, "outputs": ["next"]}
        )

    for zero in (0.0, -0.0, 0.0, -0.0):
        (got,) = run(scale=-0.0, bias=zero).json()["outputs"]["next"]["data"]
        assert np.signbit(got) == np.signbit(zero)
    assert run(bias=1).status_code == 200
    assert_problem(run(bias=True), 422, "invalid_request", "bias")


def test_each_repeat_of_a_graph_draws_its_own_seed(space):
    nodes = [{"op": "dropout", "inputs": {"x": "w"}, "outputs": {"out": "next"}}]
    assert len({space.step(nodes=nodes).json()["attrs"][0]["seed"] for _ in TIMES}) == len(TIMES)


def test_each_repeat_of_an_op_uses_the_seed_that_it_reports(ops):
    x = np.ones(256, "f4")
    replies = [ops.call("dropout", {"x": x}) for _ in TIMES]
    assert len({reply.attrs["seed"] for reply in replies}) == len(TIMES)
    for reply in replies:
        assert (ops.dropout(x, **reply.attrs).mask == reply.outputs["mask"]).all()
    for _ in TIMES:
        inputs = {"mask": x.astype("u1"), "out_grad": x}
        assert ops.call("dropout_grad", inputs, {"fix_seed": False}).attrs["seed"] is None


def test_each_repeat_of_a_graph_has_its_own_offset(ops):
    graph, x = Graph(), np.ones(256, "f4")
    given = graph.input("x")
    graph.output(free=graph.dropout(given, seed=1).mask, drawn=graph.dropout(given).mask)
    graph.output(fixed=graph.dropout(given, seed=1, offset=9).mask)
    fixed = Graph()
    fixed.output(free=fixed.dropout(fixed.input("x"), seed=1).mask)
    for offset in (0, 0, 0, 3, 4, 5, 6, 6, 0, 2**32 - 1, 2**32 - 1, 2**32 - 1, 7):
        reply = ops.run(graph, {"x": x}, offset=offset)
        assert [attrs["offset"] for attrs in reply.attrs] == [offset, offset, 9]
        for mask, attrs in zip(reply.outputs.values(), reply.attrs, strict=True):
            assert (mask == ops.dropout(x, **attrs).mask).all()
        assert ops.run(fixed, {"x": x}, offset=offset).attrs[0]["offset"] == offset


def test_an_offset_is_checked_on_a_repeat_too(server):
    def post(query, **fields):
        nodes = [{"op": "dropout", "inputs": {"x": "x"}, "outputs": {"out": "y"}}]
        graph = {"inputs": {"x": 1}, "nodes": nodes, "outputs": ["y"], **fields}
        return server.http.post(f"/graph?{query}", json=graph)

    for n in TIMES:
        assert post(f"offset={n}").json()["attrs"][0]["offset"] == n
        assert post("offset=2", offset=2).status_code == 200
    assert_problem(post("offset=3", offset=2), 422, "invalid_request", "offset")
    assert_problem(post(f"offset={2**32}"), 422, "invalid_request", "offset")
    assert_problem(post("offset=1&if_version=1"), 422, "invalid_request", "if_version")


def test_nodes_that_are_alike_draw_different_seeds(ops):
    graph = Graph()
    x = graph.input("x")
    graph.output(first=graph.dropout(x).mask, second=graph.dropout(x).mask)
    for _ in TIMES:
        reply = ops.run(graph, {"x": np.ones(256, "f4")})
        assert (reply.outputs["first"] != reply.outputs["second"]).any()


def test_a_node_like_an_earlier_one_is_checked_all_the_same(server):
    for wrong in ({"inputs": {"x": 1, "y": "w"}}, {"outputs": {"out": ""}}, {"label_": "a"}):
        nodes = [PRODUCT, {**PRODUCT, "outputs": {"out": "z"}, **wrong}]
        graph = {"inputs": {"x": 1, "w": 1}, "nodes": nodes, "outputs": []}
        assert_problem(server.http.post("/graph", json=graph), 422, "invalid_request", "node 1")


def test_repeats_have_their_constants_and_may_give_bools_or_one_value_twice(ops):
    graph = Graph()
    shifted = graph.add(graph.concat([graph.input("x"), [], [10, 20, 30]]), 0.5)
    graph.output(shifted=shifted, small=graph.less_than(shifted, 3))
    for n in TIMES:
        x = np.array([n], "f4")
        got = ops.run(graph, {"x": x}).outputs
        assert got["shifted"].tolist() == [n + 0.5, 10.5, 20.5, 30.5]
        assert got["small"].tolist() == [n < 3, False, False, False]
        twice = ops.call("scale", {"x": x}, outputs=["out", "Out"]).outputs
        assert twice["out"] == twice["Out"] == n


@pytest.mark.slow
def test_a_long_graph_is_parsed_until_it_repeats_and_lowered_once(tmp_path):
    faults = Faults(tmp_path)
    graph = Graph()
    value = graph.dropout(graph.scale(graph.input("x"), scale=graph.attr("rate")), p=0).out
    for _ in range(600):
        value = graph.add(value, 1.0)
    graph.output(y=value)
    with Server(env=faults.environment) as server, Client(server.url) as ops:

        def run(x, rate):
            got = ops.run(graph, {"x": np.array([x], "f4")}, {"rate": rate}).outputs["y"]
            assert got.tolist() == [x * rate + 600]

        for x in range(8):
            run(x, 2)
        assert (faults.calls("parse_nodes"), faults.calls("lower")) == (2, 1)
        for rate in TIMES:
            run(1, rate + 3)
        assert faults.calls("lower") == 1


def test_each_repeat_has_its_own_version_and_request_id(space):
    graph = {"workspace": space.id, "nodes": [ADD_ONE], "outputs": [], "keep": {"w": "next"}}

    def step(version, **fields):
        headers = {"x-request-id": f"step-{version}"}
        path = f"/graph?if_version={version}"
        return space.http.post(path, json={**graph, **fields}, headers=headers)

    assert [step(n + 1).json()["version"] for n in TIMES] == [2, 3, 4, 5, 6]
    conflict = assert_problem(step(3), 409, "version_conflict")
    assert (conflict["version"], conflict["last_request_id"]) == (6, "step-5")
    assert space.values() == {"w": [6, 7]}
    for _ in TIMES:
        assert step(6, if_version=6, keep={}).status_code == 200
    assert_problem(step(7, if_version=6, keep={}), 422, "invalid_request", "if_version")


def test_a_repeat_follows_its_workspace(server, space):
    table = whole_table(
        {"x": np.array([2], "f4")}, workspace=space.id, nodes=[PRODUCT], outputs=["y"]
    )
    for stored in ([1, 2], [3, 4], [[5], [6], [7]], [1, 2]):
        version = space.put(w=stored).json()["version"]
        for _ in TIMES:
            got, fields = read_whole(post_table(server, "/graph", table))
            assert (got["y"].tolist(), fields["version"]) == (
                np.multiply(2, stored).tolist(),
                version,
            )
    space.http.delete(f"{space.path}/tensors/w")
    assert_problem(post_table(server, "/graph", table), 422, "invalid_request", "'w'")
    space.http.delete(space.path)
    assert_problem(post_table(server, "/graph", table), 404, "unknown_workspace")


@pytest.mark.slow
def test_a_workspace_is_whole_after_a_repeat_that_outlived_what_was_known_of_it():
    with Server("--max-workspaces", MAX_REMEMBERED + 1) as server:
        first = Space(server)
        first.put(w=[0])
        for _ in TIMES:
            first.step()
        for _ in range(MAX_REMEMBERED):
            Space(server).version()
        assert first.step().json()["version"] == 7
        assert first.values() == {"w": [6]}


@pytest.mark.slow
def test_a_repeat_is_not_for_another_key():
    with Server(env={"OPSERVE_API_KEYS": "first-key,second-key"}) as server:
        own = Space(server)
        own.put(w=[0])
        for _ in TIMES:
            own.step()
        for key, status, code in (
            ("second-key", 404, "unknown_workspace"),
            ("x", 401, "unauthorized"),
        ):
            assert_problem(own.step({"authorization": f"Bearer {key}"}), status, code)
        assert own.values() == {"w": [5]}


@pytest.mark.slow
def test_a_repeat_that_must_be_checked_afresh_holds_its_result_once():
    """One result fits the budget, and two do not."""
    with Server("--max-inflight-bytes", "6MiB") as server:
        space = Space(server)
        space.put(x=[[1]] * 1000, w=[1] * 1000)
        graph = {"workspace": space.id, "nodes": [PRODUCT], "outputs": ["y"]}
        for more in ({}, {}, {}, {"other": [1]}, {}):
            if more:
                space.put(**more)
            assert server.http.post("/graph", json=graph).status_code == 200
