"""Graphs stored as ops, through plain HTTP."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opserve.dtypes import V2_NAMES
from tests.service.space import Space
from tests.stored.support import (
    B,
    W,
    X,
    call,
    dense,
    dense_gradients,
    dense_graph,
    node,
    outputs_of,
    put,
    stamped_graph,
    store,
)
from tests.support.catalog import OPS, WITH_METHODS
from tests.support.wire import (
    STREAM,
    assert_problem,
    b64,
    from_json,
    ipc,
    post_table,
    read_whole,
    whole_table,
)


def stored_node(op, outputs, attrs=None, **inputs):
    return {"op": op, "inputs": inputs, "outputs": outputs, "attrs": attrs}


def run_graph(server, nodes, outputs, inputs, **fields):
    body = {"nodes": nodes, "outputs": outputs, "inputs": inputs, **fields}
    return server.http.post("/graph", json=body)


def test_an_op_is_made_replaced_and_deleted(clean):
    made = put(clean, "dense", dense_graph())
    assert (made.status_code, made.headers["location"]) == (201, "/ops/dense")
    described = clean.http.get("/ops/dense").json()
    assert described == made.json()
    assert described["outputs"] == ["y"]
    assert described["weights"] == {
        "w": {"dtype": "float32", "shape": [2, 3]},
        "b": {"dtype": "float32", "shape": [3]},
    }
    optional = {given["name"]: given["optional"] for given in described["inputs"]}
    assert optional == {"x": False, "w": True, "b": True}
    for _ in range(3):  # the third is recognised as a repeat, and is not decoded
        assert outputs_of(call(clean, "dense", x=X)) == {"y": dense().tolist()}

    replaced = put(clean, "dense", dense_graph(inputs={"w": (-W).tolist(), "b": B.tolist()}))
    assert (replaced.status_code, replaced.json()["version"]) == (200, described["version"] + 1)
    assert outputs_of(call(clean, "dense", x=X)) == {"y": dense(w=-W).tolist()}

    assert clean.http.delete("/ops/dense").status_code == 204
    assert_problem(call(clean, "dense", x=X), 404, "unknown_op")
    assert_problem(clean.http.get("/ops/dense"), 404, "unknown_op")
    assert_problem(clean.http.delete("/ops/dense"), 404, "unknown_op", "dense")


def test_it_is_stored_and_called_in_arrow(clean):
    fields = dense_graph()
    del fields["inputs"]
    w, b, x = W.astype("f8"), B.astype("f8"), X.astype("f8")
    body = ipc(whole_table({"w": w, "b": b}, **fields))
    store(clean, "dense", body, headers={"content-type": STREAM})
    for _ in range(3):
        arrays, _ = read_whole(post_table(clean, "/ops/dense", whole_table({"x": x})))
        assert_array_equal(arrays["y"], dense(x, w, b), strict=True)
    assert call(clean, "dense", x=X).json()["outputs"]["y"]["dtype"] == "float64"
    weights, _ = read_whole(clean.http.get("/ops/dense/weights", headers={"accept": STREAM}))
    assert_array_equal(weights["w"], w, strict=True)


def test_weights_of_every_kind_are_read_back(clean):
    weights = {
        "half": np.float16([1, 2, 3]),
        "flags": np.array([True, False, True]),
        "wide": np.int64([[2**62], [-1]]),
        "scalar": np.array(2.5),
        "empty": np.zeros((0, 3), "f4"),
        "ünï/cödé 1": np.uint8([7]),
    }
    store(clean, "kinds", {"inputs": {n: b64(w) for n, w in weights.items()}, "outputs": ["half"]})
    got = clean.http.get("/ops/kinds/weights?encoding=list").json()["outputs"]
    assert got.keys() == weights.keys()
    for name, weight in weights.items():
        assert_array_equal(from_json(got[name]), weight, strict=True)
    assert list(outputs_of(clean.http.get("/ops/kinds/weights?names=wide,half"))) == [
        "wide",
        "half",
    ]
    assert_problem(clean.http.get("/ops/kinds/weights?names=v"), 404, "not_found", "'v'")


def test_a_given_weight_takes_the_stored_ones_place_and_gets_its_gradient(clean):
    store(clean, "dense", dense_graph())
    other = W[::-1] * 2
    assert outputs_of(call(clean, "dense", x=X, w=other)) == {"y": dense(w=other).tolist()}
    assert outputs_of(call(clean, "dense", x=X)) == {"y": dense().tolist()}

    inputs = {"data": X.tolist(), "mine": other.tolist(), "bias": {"op": "dense", "ref": "b"}}
    nodes = [stored_node("dense", {"y": "y"}, x="data", w="mine", b="bias")]
    wanted = {"data@GRAD": "x", "mine@GRAD": "w", "bias@GRAD": "b"}
    got = outputs_of(run_graph(clean, nodes, list(wanted), inputs, backward="y"))
    assert got == {name: dense_gradients(w=other)[port].tolist() for name, port in wanted.items()}

    got = outputs_of(call(clean, "dense_grad", x=X, y_grad=np.ones((3, 3))))
    assert got == {"x_grad": dense_gradients()["x"].tolist()}


def test_a_weight_is_a_tensor_wherever_a_ref_may_stand(clean):
    store(clean, "dense", dense_graph())
    bias = {"op": "dense", "ref": "b"}
    assert outputs_of(call(clean, "add", x=bias, y=[1, 1, 1])) == {"out": (B + 1).tolist()}
    space = Space(clean)
    assert clean.http.post(f"{space.path}/tensors", json={"inputs": {"v": bias}}).is_success
    store(clean, "borrower", dense_graph(inputs={"w": (-W).tolist(), "b": bias}))
    assert_problem(call(clean, "relu", x={**bias, "ref": "c"}), 422, "invalid_request", "'c'")
    assert_problem(call(clean, "relu", x={**bias, "op": "dens"}), 422, "invalid_request", "dense")
    assert_problem(call(clean, "relu", x={**bias, "op": "dense@0"}), 409, "version_conflict")

    clean.http.delete("/ops/dense")
    assert outputs_of(clean.http.get(f"{space.path}/tensors?encoding=list")) == {"v": B.tolist()}
    assert outputs_of(call(clean, "borrower", x=X)) == {"y": dense(w=-W).tolist()}
    clean.http.delete(space.path)


def test_what_it_reads_from_a_workspace_is_copied(clean):
    space = Space(clean)
    space.put(w=W.tolist(), bias=B.tolist(), unread=[1], x=[2])
    graph = dense_graph(inputs={"b": {"ref": "bias"}}, workspace=space.id)
    assert_problem(put(clean, "dense", {**graph, "if_version": 7}), 409, "version_conflict")
    assert store(clean, "dense", graph)["weights"].keys() == {"w", "b"}
    space.put(w=(-W).tolist())
    clean.http.delete(space.path)
    assert outputs_of(call(clean, "dense", x=X)) == {"y": dense().tolist()}


def test_an_inner_op_stays_as_it_was(clean):
    pinned = f"dense@{store(clean, 'dense', dense_graph())['version']}"
    nodes = [stored_node(pinned, {"y": "h"}, x="x"), node("scale", "y", {"scale": 2}, x="h")]
    store(clean, "outer", {"arguments": ["x"], "nodes": nodes, "outputs": {"twice": "y"}})
    store(clean, "dense", stamped_graph(1))
    assert outputs_of(call(clean, "outer", x=X)) == {"twice": (2 * dense()).tolist()}

    clean.http.delete("/ops/dense")
    wrapper = [stored_node("outer", {"twice": "y"}, x="x")]
    store(clean, "outer", {"arguments": ["x"], "nodes": wrapper, "outputs": {"twice": "y"}})
    got = outputs_of(run_graph(clean, wrapper, ["x@GRAD"], {"x": X[:2].tolist()}, backward="y"))
    assert got == {"x@GRAD": (2 * dense_gradients(X[:2])["x"]).tolist()}


def test_a_version_must_be_one_of_the_last_five(clean):
    for stamp in range(6):
        store(clean, "sixth", stamped_graph(stamp))

    def uses(name):
        yield call(clean, name, x=[1, 1])
        yield run_graph(clean, [stored_node(name, {"by_a": "y"}, x="x")], ["y"], {"x": [1, 1]})
        yield clean.http.get(f"/ops/{name}")
        yield clean.http.get(f"/ops/{name}/weights")

    for refused in uses("sixth@1"):
        assert assert_problem(refused, 409, "version_conflict", "sixth@1")["version"] == 6
    assert [reply.status_code for reply in uses("sixth@2")] == [200] * 4
    assert_problem(call(clean, "sixth@new", x=[1, 1]), 422, "invalid_request", "sixth@new")


def test_random_nodes_follow_the_calls_seed_with_streams_of_their_own(clean):
    attrs = {"p": 0.5, "seed": 1}
    nodes = [node("dropout", name, attrs, x="x") for name in "ab"]
    described = store(clean, "noisy", {"arguments": ["x"], "nodes": nodes, "outputs": ["a", "b"]})
    assert {attr["name"] for attr in described["attrs"]} == {"seed", "offset", "is_test"}
    ones = [1] * 256

    def draw(**attrs):
        return outputs_of(call(clean, "noisy", attrs, x=ones))

    first = draw(seed=5)
    assert first == draw(seed=5)
    masks = [first["a"], first["b"], draw(seed=6)["a"], draw(seed=5, offset=1)["a"]]
    masks += [draw()["a"] for _ in range(4)]
    assert len(set(map(tuple, masks))) == len(masks)
    assert all(set(mask) == {0, 2} and 88 < mask.count(0) < 168 for mask in masks[:4])
    assert draw(is_test=True) == {"a": ones, "b": ones}
    drawn = call(clean, "noisy", x=ones)
    assert draw(seed=drawn.json()["attrs"]["seed"]) == outputs_of(drawn)

    inner = [stored_node("noisy", {"a": "y"}, {"seed": 5}, x="x")]
    got = outputs_of(run_graph(clean, inner, ["y", "x@GRAD"], {"x": ones}, backward="y"))
    assert got == {"y": first["a"], "x@GRAD": first["a"]}


def test_a_graph_may_have_a_backward_pass_of_its_own(clean):
    store(clean, "slopes", dense_graph(backward="y", outputs={"slope": "w@GRAD"}))
    assert outputs_of(call(clean, "slopes", x=X)) == {"slope": dense_gradients()["w"].tolist()}


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_METHODS)
def test_any_op_answers_inside_a_stored_one_as_it_does_alone(clean, name):
    op = OPS[name]
    inputs, attrs = op.example_inputs, dict(op.example_attrs)
    attrs |= {"is_test": True} if "is_test" in op.attrs.model_fields else {}
    alone = call(clean, name, attrs, **inputs).json()["outputs"]
    only = stored_node(name, {port: f"{port}'" for port in alone}, attrs, **{n: n for n in inputs})
    graph = {"arguments": list(inputs), "nodes": [only], "outputs": only["outputs"]}
    store(clean, "wrapped", graph)
    inside = call(clean, "wrapped", **inputs).json()["outputs"]
    assert {port: t["data"] for port, t in inside.items()} == {
        p: t["data"] for p, t in alone.items()
    }
    declared = clean.http.get("/v2/models/wrapped").json()["outputs"]
    assert [o["datatype"] for o in declared] == [V2_NAMES[t["dtype"]] for t in inside.values()]


@pytest.mark.parametrize("name", ["a", "A.b-c_9", "x" * 64, "graph", "gelu.fp16"])
def test_good_names(clean, name):
    store(clean, name, stamped_graph(2))
    assert clean.http.get(f"/v2/models/{name}").json()["name"] == name
    assert outputs_of(call(clean, name, x=[1, 3]))["by_a"] == [2, 6]


@pytest.mark.parametrize("name", ["9a", "_a", "x" * 65, "a%20b", "é", "a%0A", "%2E%2E", "a@1"])
def test_bad_names(clean, name):
    assert_problem(put(clean, name, stamped_graph(2)), 422, "invalid_request", "64 letters")


def test_a_built_in_op_cannot_be_changed(clean):
    for name in ("gelu", "layer_norm_grad"):
        assert_problem(put(clean, name, stamped_graph(2)), 409, "name_taken", name)
        assert_problem(clean.http.delete(f"/ops/{name}"), 409, "name_taken", name)


@pytest.mark.parametrize(
    ("fields", "mention"),
    [
        ({"arguments": []}, "'x'"),
        ({"arguments": ["x", "w"]}, "'w'"),
        ({"outputs": ["z"]}, "'z'"),
        ({"outputs": []}, "outputs"),
        ({"nodes": [node("rleu", "y", x="x")]}, "relu"),
        ({"nodes": [node("relu", "y", x="y")]}, "'y'"),
        ({"nodes": [node("scale", "y", {"scale": "big"}, x="x")]}, "scale"),
        ({"nodes": [7]}, "node 0"),
        ({"keep": {"w": "y"}}, "keep"),
        ({"inputs": {"w": {"ref": "w"}, "b": [1]}}, "workspace"),
        ({"inputs": {"w": {"dtype": "bool", "data": [True]}, "b": [1]}}, "bool"),
        ({"inputs": {"w": [1], "b": [1], "__metadata__": [1]}}, "__metadata__"),
    ],
)
def test_a_bad_graph_is_refused_and_changes_nothing(clean, fields, mention):
    version = store(clean, "dense", dense_graph())["version"]
    assert_problem(put(clean, "dense", dense_graph(**fields)), 422, "invalid_request", mention)
    reply = call(clean, "dense", x=X)
    assert (outputs_of(reply), reply.json()["op"]) == ({"y": dense().tolist()}, f"dense@{version}")


def test_a_bad_call_names_the_node_inside(clean):
    store(clean, "dense", dense_graph())
    assert_problem(call(clean, "dense", x=[[1, 2, 3]]), 422, "invalid_request", "dense", "matmul")
    assert_problem(call(clean, "dense"), 422, "invalid_request", "x: this input is required")


def test_nesting_cannot_multiply_nodes_past_the_limit(clean):
    def tenfold(op, port):
        nodes = [stored_node(op, {port: f"v{n + 1}"}, x=f"v{n}") for n in range(10)]
        nodes[0]["inputs"]["x"] = "x"
        return put(clean, "big", {"arguments": ["x"], "nodes": nodes, "outputs": {"y": "v10"}})

    assert tenfold("relu", "out").is_success
    assert all(tenfold("big", "y").is_success for _ in range(3))
    assert_problem(tenfold("big", "y"), 413, "too_large", "--max-nodes", "100000")


def test_the_interactive_docs_follow_the_stored_ops(clean):
    def paths():
        return clean.http.get("/openapi.json").json()["paths"]

    assert paths()["/ops/{name}"].keys() == {"get", "put", "delete"}
    example = paths()["/ops/{name}"]["put"]["requestBody"]["content"]["application/json"]["example"]
    store(clean, "tried", example)
    schema = paths()["/ops/tried"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert schema["properties"]["inputs"]["required"] == ["x"]
    clean.http.delete("/ops/tried")
    assert "/ops/tried" not in paths()
