"""Ops with bools, indices, list attributes or any number of inputs, in every format."""

import numpy as np
import pyarrow as pa
import pytest

import opserve_kernels
from opserve_client import Client, Graph, InvalidRequestError
from tests.support.wire import assert_problem, post_table


@pytest.fixture(params=["arrow", "json"])
def client(server, request):
    with Client(server.url, format=request.param) as opened:
        yield opened


def node(op, out, attrs=None, **inputs):
    return {"op": op, "inputs": inputs, "attrs": attrs, "outputs": {"out": out}}


def test_concat_takes_a_list_in_a_call_and_in_a_graph(client):
    parts = [np.full((n, 2), n, "i4") for n in range(12)]
    np.testing.assert_array_equal(client.concat(parts), np.concatenate(parts), strict=True)
    graph = Graph()
    x = graph.input("x")
    joined = graph.concat([x, [[9]], x], axis=1)
    graph.output(joined=joined, gradient=graph.gradients(joined, [x])[0])
    got = client.run(graph, {"x": [[1]]}).outputs
    assert (got["joined"].tolist(), got["gradient"].tolist()) == ([[1, 9, 1]], [[2]])


def test_bools_and_indices_go_in_and_come_out(client):
    x = np.array([3, 1, 2], "f2")
    small = client.less_than(x, 2.5)
    np.testing.assert_array_equal(small, np.array([False, True, True]), strict=True)
    assert client.where(small, x, 0).tolist() == [0, 1, 2]
    out, indices = client.topk(x, k=2)
    assert (out.tolist(), indices.tolist()) == ([3, 2], [0, 2])
    assert client.gather(x, [-1, 0]).tolist() == [2, 3]


def test_a_derived_gradient_op_gives_what_its_inputs_allow(client):
    inputs = {"x": [[1, 3]], "out_grad": [[5, 7]]}
    for _ in range(3):
        assert list(client.call("layer_norm_grad", inputs).outputs) == ["x_grad"]
    got = client.call("layer_norm_grad", {**inputs, "bias": [0, 0]}).outputs
    assert (list(got), got["bias_grad"].tolist()) == (["x_grad", "bias_grad"], [5, 7])


def test_asking_for_the_gradient_of_an_absent_input_is_refused(server):
    body = {"inputs": {"x": [[1, 3]], "out_grad": [[5, 7]]}, "outputs": ["bias_grad"]}
    response = server.http.post("/ops/layer_norm_grad", json=body)
    assert_problem(response, 422, "invalid_request", "bias_grad")


def test_an_index_out_of_range_is_refused_with_its_place(server):
    response = server.http.post("/ops/gather", json={"inputs": {"x": [1, 2], "index": [0, 7]}})
    assert_problem(response, 422, "invalid_request", "7 at [1]")


def test_rows_with_bindings_and_attributes_as_text(server):
    def column(path):
        reply = post_table(server, path, pa.table({"a": [1.0, 4], "b": [2.0, 3], "c": [5.0, 6]}))
        return pa.ipc.open_stream(reply.content).read_all()["out"].to_pylist()

    assert column("/ops/less_than?inputs.x=a&inputs.y=b") == [True, False]
    assert column("/ops/concat?inputs.x0=c&inputs.x1=a&inputs.x2=b") == [5, 6, 1, 4, 2, 3]
    assert column("/ops/reshape?inputs.x=a&shape=-1,1") == [[1], [4]]
    assert column("/ops/slice?inputs.x=a&axes=0&starts=1&ends=2") == [4]


def test_v2_takes_a_list_attribute_as_text_and_gives_it_back(server):
    x = {"name": "x", "shape": [2], "datatype": "BOOL", "data": [True, False]}
    body = {"inputs": [x], "parameters": {"shape": "2,2"}}
    reply = server.http.post("/v2/models/expand/infer", json=body).json()
    assert reply["parameters"] == {"shape": "2,2"}
    assert reply["outputs"] == [{**x, "name": "out", "shape": [2, 2], "data": [True, False] * 2}]


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "dtype", "data"),
    [
        ("cast", {"x": [0.1, 16777217]}, {"dtype": "float64"}, "float64", [0.1, 16777217]),
        ("cast", {"x": [True, 2**53 + 1]}, {"dtype": "int64"}, "int64", [1, 2**53 + 1]),
        ("cast", {"x": [2**63]}, {"dtype": "float64"}, "float64", [2**63]),
        ("add", {"x": [1], "y": [2]}, {}, "float32", [3]),
        ("add", {"x": {"dtype": "int32", "data": [1]}, "y": [2]}, {}, "int32", [3]),
        ("sum", {"x": [1, 2]}, {}, "float32", 3),
        ("reshape", {"x": [True]}, {"shape": []}, "bool", True),
    ],
)
def test_a_bare_list_in_one_op(server, op, inputs, attrs, dtype, data):
    reply = server.http.post(f"/ops/{op}", json={"inputs": inputs, "attrs": attrs}).json()
    assert (reply["outputs"]["out"]["dtype"], reply["outputs"]["out"]["data"]) == (dtype, data)


WIDEN = node("cast", "y", {"dtype": "float64"}, x="x")
ROUNDED = float(np.float32(0.1))


@pytest.mark.parametrize(
    ("x", "fields", "expected"),
    [
        ([0.1], {"nodes": [WIDEN]}, {"y": ("float64", [0.1])}),
        ([0.1], {"nodes": [WIDEN]}, {"y": ("float64", [ROUNDED]), "x": ("float32", [ROUNDED])}),
        ([0.1], {"nodes": [WIDEN, node("scale", "z", x="x")]}, {"y": ("float64", [ROUNDED])}),
        ([1], {"nodes": [WIDEN], "backward": "y"}, {"x@GRAD": ("float32", [1])}),
        ([1], {"nodes": [WIDEN], "backward": "y"}, {"y@GRAD": ("float64", [1])}),
        ([True], {"nodes": [node("concat", "y", x0="x", x1="x")]}, {"y": ("bool", [True, True])}),
        ([1], {"nodes": [node("concat", "y", x0="x", x1="x")]}, {"y": ("float32", [1, 1])}),
        ([0], {"nodes": [node("gather", "y", x="x", index="x")]}, {"y": ("int64", [0])}),
    ],
)
def test_a_bare_list_in_a_graph(server, x, fields, expected):
    graph = {"inputs": {"x": x}, "outputs": list(expected), **fields}
    outputs = server.http.post("/graph", json=graph).json()["outputs"]
    assert {name: (t["dtype"], t["data"]) for name, t in outputs.items()} == expected


LONG = 2**24 + 1  # the least whole number that float32 rounds


def test_whole_numbers_that_float32_would_round_are_kept(client):
    assert client.gather([10, LONG], [1]).tolist() == [LONG]
    assert client.equal([LONG], [LONG - 1]).tolist() == [False]
    assert client.concat([[1], [2**63 - 1]]).tolist() == [1, 2**63 - 1]
    assert client.maximum([LONG], [0.5]).dtype == client.add([LONG], [0.5]).dtype == "float32"
    assert client.where([False], [1], -(10**9)).dtype == "float32"
    graph = Graph()
    graph.output(y=graph.reshape([[LONG]], shape=[1]))
    assert client.run(graph).outputs["y"].tolist() == [LONG]
    assert opserve_kernels.run("equal", {"x": [LONG], "y": LONG - 1})["out"].tolist() == [False]


def test_every_op_reads_plain_lists_by_the_same_rules(client):
    assert client.add([LONG], [0]).tolist() == client.multiply([LONG], [1]).tolist() == [LONG]
    assert client.sum([LONG, 2]).item() == LONG + 2
    assert client.argmax([LONG - 1, LONG]).item() == 1
    with pytest.raises(InvalidRequestError, match=r"x: .* got bool"):
        client.one_hot([True, False], num_classes=2)


@pytest.mark.parametrize(
    ("y", "dtype", "total"),
    [
        ([0], "int64", LONG),
        ({"dtype": "int64", "data": [0]}, "int64", LONG),
        ([0.5], "float32", 2**24),
        ({"dtype": "float32", "data": [0]}, "float32", 2**24),
    ],
)
def test_a_long_whole_number_in_a_graph_suits_the_input_beside_it(server, y, dtype, total):
    node = {"op": "add", "inputs": {"x": "x", "y": "y"}, "outputs": {"out": "out"}}
    graph = {"inputs": {"x": [LONG], "y": y}, "nodes": [node], "outputs": ["out"]}
    out = server.http.post("/graph", json=graph).json()["outputs"]["out"]
    assert (out["dtype"], out["data"]) == (dtype, [total])


def test_lists_that_would_be_misread_are_refused(client):
    query, key = np.ones((1, 1, 1, 1), "f4"), np.array([1, 100], "f4").reshape(1, 2, 1, 1)
    assert client.attention(query, key, key, [True, False]).item() == 1
    graph = Graph()
    graph.output(y=graph.attention(query, key, key, [1, 0]))
    for call in (lambda: client.attention(query, key, key, [1, 0]), lambda: client.run(graph)):
        with pytest.raises(InvalidRequestError, match=r"mask: .* or bool, got int64"):
            call()
    with pytest.raises(InvalidRequestError, match=r"index: .* got bool"):
        client.gather([5, 6], [True, False])


def test_a_call_in_this_process_refuses_what_only_looks_like_a_tensor(client):
    for x in (np.ma.array([1.0, 1e9], mask=[0, 1]), client.dropout([1, 2], seed=1)):
        with pytest.raises(opserve_kernels.OpError, match=r"masked elements|an op's outputs"):
            opserve_kernels.run("mean", {"x": x})


def test_integer_attributes_have_up_to_64_bits(client):
    x = np.arange(6).reshape(2, 3)
    got = client.slice(x, axes=[1], starts=[2], ends=[-(2**63)], strides=[-(2**63)])
    np.testing.assert_array_equal(got, x[:, 2:])
    with pytest.raises(InvalidRequestError, match=r"strides: .* 64 bits"):
        client.slice(x, axes=[1], starts=[2], ends=[0], strides=[-(2**66)])


def test_clip_refuses_limits_that_it_cannot_keep_integers_within(client):
    assert client.clip(np.array([1, 2**60]), min=1.2, max=2**53 - 1).tolist() == [2, 2**53 - 1]
    for limits in ({"min": 1.2, "max": 1.8}, {"min": 2**53 + 1}, {"max": 2**60 + 1}):
        with pytest.raises(InvalidRequestError, match=r"min|max"):
            client.clip(np.array([1, 2, 3]), **limits)
