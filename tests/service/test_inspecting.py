"""keep_if, dry_run, check_nan, profile and labels."""

import json
import math

import numpy as np
import pytest

from tests.onnx.support import as_bytes, parsed
from tests.support.wire import (
    STREAM,
    assert_problem,
    post_table,
    read_table,
    read_whole,
    whole_table,
)


def node(op, out, label=None, attrs=None, **inputs):
    return {"op": op, "inputs": inputs, "outputs": {"out": out}, "attrs": attrs, "label": label}


def post(server, **fields):
    return server.http.post("/graph", json=fields)


@pytest.fixture(scope="module")
def root_of_log(server):
    text = "g (float[N] x) => (float[N] y) { a = Add(x, w)\n l = Log(a)\n y = Sqrt(l) }"
    model = parsed(text, w=np.zeros(1, "f4"))
    for each, name in zip(model.graph.node, ("shift", "log", "root"), strict=True):
        each.name = name
    assert server.http.put("/ops/root_of_log", content=as_bytes(model)).status_code == 201
    yield "/ops/root_of_log"
    server.http.delete("/ops/root_of_log")


def test_keep_if_decides_whether_anything_is_kept(space):
    nodes = [node("add", "next", x="w", y="d"), node("isfinite", "ok", x="d")]
    request = {"workspace": space.id, "nodes": nodes, "keep": {"w": "next"}, "keep_if": "ok"}
    expected, version = np.array([1.0, 2]), 1
    for d in (1, math.inf, 1, math.nan, 1, math.inf):  # repeated, so that some are not parsed
        table = whole_table({"d": np.array([d], "f4")}, **request, outputs=["next"])
        outputs, fields = read_whole(post_table(space, "/graph", table))
        np.testing.assert_array_equal(outputs["next"], expected + d)
        if math.isfinite(d):
            expected, version = expected + d, version + 1
        assert (fields["kept"], fields["version"]) == (math.isfinite(d), version)
        assert space.values() == {"w": expected.tolist()}


@pytest.mark.parametrize("condition", [True, False])
def test_the_condition_may_be_an_input_or_stored_and_also_an_output(space, condition):
    space.put(stored={"dtype": "bool", "data": condition})
    for name in ("given", "stored"):
        reply = space.step(inputs={"given": [[condition]]}, keep_if=name, outputs=[name]).json()
        assert (reply["kept"], list(reply["outputs"])) == (condition, [name])
    assert space.values()["w"] == ([3, 4] if condition else [1, 2])


@pytest.mark.parametrize(
    ("fields", "detail"),
    [
        ({"keep_if": "w"}, "keep_if: expected 'w' to be one bool, got float32 [2]"),
        ({"keep_if": "c", "inputs": {"c": [True, True]}}, "one bool, got bool [2]"),
        ({"keep_if": "nothing"}, "got 'nothing'"),
        ({"keep_if": "w", "keep": {}}, "keep_if: expected the field keep with it"),
    ],
)
@pytest.mark.parametrize("dry_run", [False, True])
def test_a_wrong_condition_is_refused(space, fields, detail, dry_run):
    assert_problem(space.step(**fields, dry_run=dry_run), 422, "invalid_request", detail)
    assert space.version() == 1


def test_a_dry_run_gives_every_shape_and_changes_nothing(space):
    nodes = [node("gather", "g", x="w", index="i"), node("sum", "s", x="g")]
    request = {"workspace": space.id, "inputs": {"i": [[7], [8], [9]]}, "nodes": nodes}
    request |= {"backward": "s", "keep": {"w": "w@GRAD"}, "dry_run": True}
    expected = {
        "i": {"dtype": "int64", "shape": [3, 1]},
        "w": {"dtype": "float32", "shape": [2]},
        "g": {"dtype": "float32", "shape": [3, 1]},
        "s": {"dtype": "float32", "shape": []},
        "w@GRAD": {"dtype": "float32", "shape": [2]},
    }
    for _ in range(4):  # the indices are out of range, which only a run would find
        assert post(space, **request).json() == {"outputs": {}, "values": expected}
    in_arrow = space.http.post("/graph", json=request, headers={"accept": STREAM})
    assert json.loads(read_table(in_arrow).schema.metadata[b"opserve"]) == {"values": expected}
    assert space.version() == 1
    assert_problem(post(space, **request, if_version=0), 409, "version_conflict")


def test_a_dry_run_is_refused_as_the_run_would_be(server):
    huge = node("expand", "e", attrs={"shape": [1 << 20, 1 << 20]}, x="x")
    request = {"inputs": {"x": [1]}, "nodes": [huge], "outputs": ["e"], "dry_run": True}
    assert_problem(post(server, **request), 413, "too_large")
    assert_problem(post(server, nodes=[]), 422, "invalid_request", "outputs")


def test_the_first_node_with_a_nan_is_named_and_nothing_is_kept(space):
    nodes = [
        node("log", "unused", x="x"),
        node("add", "a", x="x", y="w"),
        node("sqrt", "r", "train.py:7", x="a"),
        node("gelu", "next", x="r"),
    ]
    request = {"nodes": nodes, "check_nan": True}
    response = space.step(inputs={"x": [-1, -3]}, **request)
    detail = "train.py:7: node 2 (sqrt): out: expected numbers, got NaN at [1]"
    assert_problem(response, 422, "not_a_number", detail)
    assert (space.values(), space.version()) == ({"w": [1, 2]}, 1)
    assert space.step(inputs={"x": [-1, -2]}, **request).status_code == 200
    assert space.values() == {"w": [0, 0]}


def test_a_nan_in_a_gradient_names_its_node(server):
    """A power of a negative number has no derivative by its exponent."""
    nodes = [node("pow", "r", x="base", y="x"), node("multiply", "m", x="r", y="r")]
    inputs = {"base": [4, -2], "x": [2, 2]}
    request = {"inputs": inputs, "nodes": nodes, "backward": "m", "check_nan": True}
    assert post(server, **request, outputs=["m"]).status_code == 200
    response = post(server, **request, outputs=["x@GRAD"])
    assert_problem(response, 422, "not_a_number", "the gradient of node 0 (pow)")


def test_a_nan_inside_a_stored_op_names_the_models_node(server, root_of_log):
    for x, culprit in (([2, -1], "'log'"), ([2, 0.5], "'root'")):
        response = server.http.post(f"{root_of_log}?check_nan=true", json={"inputs": {"x": x}})
        assert_problem(response, 422, "not_a_number", culprit)
    call = {"op": "root_of_log", "inputs": {"x": "x"}, "outputs": {"y": "y"}}
    inputs = {"x": [2, 3], "y@GRAD": [1, "NaN"]}
    request = {"inputs": inputs, "nodes": [call], "backward": "y", "outputs": ["x@GRAD"]}
    response = post(server, **request, check_nan=True)
    assert_problem(response, 422, "not_a_number", "the gradient of node 0 (root_of_log)")
    assert "'root'" in response.json()["detail"]


def test_a_profile_lists_each_kernel_with_its_nodes(server):
    nodes = [
        node("exp", "e", x="x"),
        node("tanh", "t", "a.py:2", x="e"),
        node("matmul", "m", x="t", y="x"),
    ]
    table = whole_table({"x": np.eye(8, dtype="f4")}, nodes=nodes, outputs=["m"], profile=True)
    profiles = [read_whole(post_table(server, "/graph", table))[1]["profile"] for _ in range(8)]
    for profile in profiles:
        assert [(kernel["kind"], kernel["nodes"]) for kernel in profile] == [
            ("map", ["node 0 (exp)", "a.py:2: node 1 (tanh)"]),
            ("product", ["node 2 (matmul)"]),
        ]
        assert all(kernel["ms"] > 0 for kernel in profile)
    assert len({json.dumps(profile) for profile in profiles[3:]}) > 1  # each run is timed afresh


def test_a_stored_op_is_profiled_by_its_own_nodes(server, root_of_log):
    reply = server.http.post(root_of_log, json={"inputs": {"x": [3]}, "profile": True}).json()
    (kernel,) = reply["profile"]
    assert [name.split("'")[1] for name in kernel["nodes"]] == ["shift", "log", "root"]
    assert "profile" not in server.http.post(root_of_log, json={"inputs": {"x": [3]}}).json()


@pytest.mark.parametrize(
    ("wrong", "detail"),
    [
        (node("add", "b", "a.py:3", x="a", y="three"), "a.py:3: node 1 (add): "),
        (node("gleu", "b", "a.py:3", x="a"), "a.py:3: node 1: unknown op"),
        (node("gather", "b", "a.py:3", x="a", index="three"), "a.py:3: node 1 (gather): index"),
        (node("gelu", "b", "two\nlines", x="a"), "node 1: label: expected at most 256 printable"),
        (node("gelu", "b", "x" * 257, x="a"), "node 1: label: expected at most 256 printable"),
        (node("gelu", "b", 3, x="a"), "node 1: label: expected a valid string"),
    ],
)
def test_an_error_has_the_nodes_label(server, wrong, detail):
    nodes = [node("gelu", "a", "a.py:2", x="x"), wrong]
    inputs = {"x": [1, 2], "three": {"dtype": "int64", "data": [1, 2, 3]}}
    response = post(server, inputs=inputs, nodes=nodes, outputs=["b"])
    assert_problem(response, 422, "invalid_request", detail)
