"""The example that the interactive docs show for a stored op succeeds."""

import numpy as np
import pytest

from tests.onnx.support import noise, parsed, tiny
from tests.stored.support import dense_graph, node, outputs_of, store
from tests.support.wire import assert_problem


def graph(arguments, *nodes, **weights):
    weights = {name: np.asarray(values).tolist() for name, values in weights.items()}
    return {"arguments": arguments, "inputs": weights, "nodes": nodes, "outputs": ["y"]}


def calling(op, out, **inputs):
    return {"op": op, "inputs": inputs, "outputs": {"y": out}}


IMAGE = parsed("g (float[n, 3, 224, 224] x) => (float[n, 3, 1, 1] y) { y = GlobalAveragePool(x) }")
TWO_SHAPES = parsed(
    """g (float[n, 5, 7] a, int64[n, 9] attention_mask) => (float[n, 9] y) {
        top = ReduceMax<keepdims = 0>(a)
        kept = Cast<to = 1>(attention_mask)
        y = Mul(top, kept)
    }"""
)
SOURCES = {
    "a large image": IMAGE,
    "a free size that a weight decides": parsed(
        "g (float[n, k] x) => (float[n, 3] y) { y = MatMul(x, w) }", w=noise(7, 3)
    ),
    "a language model": tiny("smollm2")[0],
    "a dense layer": dense_graph(),
    "a loss": graph(
        ["x", "label"],
        node("matmul", "logits", x="x", y="w"),
        node("cross_entropy", "y", input="logits", label="label") | {"outputs": {"loss": "y"}},
        w=noise(13, 5),
    ),
    "a table": graph(["ids"], node("embedding", "y", x="ids", weight="w"), w=noise(6, 4)),
    "reshaped ids": graph(
        ["ids"],
        node("reshape", "flat", {"shape": [-1]}, x="ids"),
        node("embedding", "y", x="flat", weight="w"),
        w=noise(6, 4),
    ),
    "attention": graph(
        ["q", "k", "v", "mask"], node("attention", "y", query="q", key="k", value="v", mask="mask")
    ),
    "a convolution": graph(
        ["x"],
        node("conv2d", "maps", x="x", weight="filters"),
        node("reshape", "flat", {"shape": [-1, 4 * 26 * 26]}, x="maps"),
        node("matmul", "y", x="flat", y="w"),
        filters=noise(4, 3, 3, 3),
        w=noise(4 * 26 * 26, 1),
    ),
    "flat images": graph(
        ["x"],
        node("reshape", "images", {"shape": [-1, 1, 12, 12]}, x="x"),
        node("conv2d", "y", x="images", weight="filters"),
        filters=noise(4, 1, 3, 3),
    ),
    "two inputs of other widths": graph(
        ["a", "b"],
        node("matmul", "left", x="a", y="u"),
        node("matmul", "right", x="b", y="v"),
        node("add", "y", x="left", y="right"),
        u=noise(11, 3),
        v=noise(17, 3),
    ),
    "a model inside": graph(["p", "q"], calling("inner", "y", a="p", attention_mask="q")),
}


def example_of(server, name):
    operation = server.http.get("/openapi.json").json()["paths"][f"/ops/{name}"]["post"]
    return operation["requestBody"]["content"]["application/json"]["example"]


@pytest.mark.slow
def test_each_example_succeeds_with_two_rows(clean):
    store(clean, "inner", TWO_SHAPES)
    for case, source in SOURCES.items():
        example = store(clean, "tried", source)["example"]
        reply = clean.http.post("/ops/tried", json=example)
        assert reply.status_code == 200, (case, example, reply.text)
        for given in example["inputs"].values():
            assert (given["shape"][0] if isinstance(given, dict) else len(given)) == 2, case
    assert example_of(clean, "tried") == example
    masked = clean.http.post("/ops/inner", json=example_of(clean, "inner"))
    assert outputs_of(masked) == {"y": [[1] * 9] * 2}
    of_gradient = clean.http.get("/ops/tried_grad").json()["example"]
    assert clean.http.post("/ops/tried_grad", json=of_gradient).status_code == 200


def test_an_op_that_takes_no_shape_is_stored_without_an_example(clean):
    never = graph(
        ["x"],
        node("matmul", "wrong", x="w", y="w"),
        node("add", "y", x="x", y="wrong"),
        w=noise(3, 5),
    )
    assert store(clean, "never", never)["example"]["inputs"] == {}


def test_a_tensor_may_be_filled_with_one_number(server):
    x = {"dtype": "float64", "shape": [1000, 1000], "fill": 0.5}
    reply = server.http.post("/ops/sum", json={"inputs": {"x": x}, "encoding": "list"})
    assert outputs_of(reply) == {"out": 500_000}


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"shape": [10**15]}, 413, "--max-body-bytes"),
        ({"shape": None}, 422, "with dtype and shape"),
        ({"fill": [1, 2]}, 422, "one number"),
        ({"data": 1}, 422, "only"),
        ({"fill": "one"}, 422, "expected a number"),
    ],
)
def test_a_bad_fill_is_refused(server, change, status, words):
    x = {"dtype": "float32", "shape": [2], "fill": 1} | change
    code = "too_large" if status == 413 else "invalid_request"
    assert_problem(server.http.post("/ops/sum", json={"inputs": {"x": x}}), status, code, words)
