"""`?precision=` on a PUT, for ONNX files and text models."""

import re

import numpy as np
import pytest

from opserve.cli.distance import from_float32
from opserve_client import Client, Graph, InvalidRequestError
from tests.backends.narrow_reference import narrow_product
from tests.onnx.support import as_bytes, noise, parsed
from tests.support.server import Server, wait_until
from tests.text.support import expected, sentences

X, W = noise(9, 70), noise(70, 50)
LAYER = as_bytes(parsed("g (float[rows, 70] x) => (float[rows, 50] y) { y = MatMul(x, w) }", w=W))
NARROW = ["int8", "bfloat16"]


@pytest.fixture
def ops(clean):
    with Client(clean.url) as client:
        yield client


def layer(ops, name, **more):
    return ops.call(name, {"x": X, **more}).outputs["y"]


@pytest.mark.parametrize("precision", NARROW)
def test_an_onnx_op_multiplies_in_its_precision_and_keeps_its_weights(ops, precision):
    assert ops.put("m", LAYER, precision=precision)["precision"] == precision
    assert np.array_equal(layer(ops, "m"), narrow_product(X, W, precision))
    assert np.array_equal(layer(ops, "m", w=-W), narrow_product(X, -W, precision))
    assert np.array_equal(ops.weights("m")["w"], W)
    assert ops.describe("m")["batch"]


@pytest.mark.slow
def test_a_put_keeps_the_precision_unless_it_gives_one(ops):
    plain = ops.put("plain", LAYER)
    narrow = ops.put("m", base="plain", precision="int8")
    assert (plain["precision"], narrow["precision"]) == ("float32", "int8")
    assert narrow["fingerprint"] != plain["fingerprint"]
    assert ops.put("m", LAYER)["fingerprint"] == narrow["fingerprint"]
    assert ops.put("second", base="m")["precision"] == "int8"
    assert ops.put("m", base="m", precision="float32")["fingerprint"] == plain["fingerprint"]
    assert np.array_equal(layer(ops, "m"), layer(ops, "plain"))
    for name in f"m@{narrow['version']}", "second":
        assert np.array_equal(layer(ops, name), narrow_product(X, W, "int8"))


def test_a_graph_has_no_precision_but_an_op_inside_keeps_its_own(ops):
    ops.put("m", LAYER, precision="int8")
    g = Graph()
    g.output(y=g.call("m", {"x": g.input("x")})["y"])
    with pytest.raises(InvalidRequestError, match="precision: only an ONNX file or a whole text"):
        ops.put("outer", g, precision="bfloat16")
    with pytest.raises(InvalidRequestError, match=r"precision.*int4"):
        ops.put("outer", LAYER, precision="int4")
    assert ops.put("m", g)["precision"] == "float32"
    assert np.array_equal(layer(ops, "m"), narrow_product(X, W, "int8"))


@pytest.mark.slow
def test_gradients_use_bfloat16_but_not_int8(ops):
    upstream, found = noise(9, 50), {}
    for precision in "float32", *NARROW:
        ops.put("m", LAYER, precision=precision)
        reply = ops.call("m_grad", {"x": X, "w": W, "y_grad": upstream})
        found[precision] = reply.outputs["w_grad"]
    assert np.array_equal(found["int8"], found["float32"])
    assert np.array_equal(found["bfloat16"], narrow_product(X.T, upstream, "bfloat16"))


@pytest.mark.parametrize("precision", NARROW)
def test_a_text_has_the_same_bits_alone_and_is_near_float32(ops, embedder, precision):
    ops.put("plain", embedder)
    ops.put("m", base="plain", precision=precision)
    texts = sentences(20)
    together, true = ops.call("m", {"text": texts}).outputs["embedding"], expected(embedder, texts)
    assert 1e-5 < abs(together - true).max() < 0.05
    for row in 0, 7, 19:
        alone = ops.call("m", {"text": [texts[row]]}).outputs["embedding"]
        assert np.array_equal(alone[0], together[row])


@pytest.mark.slow
def test_put_prints_the_distance_from_float32(ops, clean, opserve, embedder, tmp_path):
    url, before = f"--url {clean.url}", clean.http.get("/ops").text.count("float32-")
    printed = opserve.succeeds(f"put m {embedder} --precision int8 {url}")
    assert "int8 against float32, on 12 sample texts:" in printed
    assert 0.99 < float(re.search(r"embedding: mean cosine ([\d.]+), worst", printed)[1]) < 1
    assert "against" not in opserve.succeeds(f"put m --base m --precision float32 {url}")
    (tmp_path / "layer.onnx").write_bytes(LAYER)
    printed = opserve.succeeds(f"put layer layer.onnx --precision bfloat16 {url}")
    assert 0.01 < float(re.search(r"y: .* largest difference ([\d.]+),", printed)[1]) < 0.2
    assert clean.http.get("/ops").text.count("float32-") == before


def test_the_distance_counts_each_tokens_label_and_integers_and_skips_masked_places(ops):
    text = """g (float[2, 3, 70] x) => (float[2, 3, 50] logits, int64[2, 3, 1] best) {
        scores = MatMul(x, w)
        logits = Add(scores, mask)
        best = ArgMax<axis=2>(logits)
    }"""
    mask = np.float32([0] + [-np.inf] * 49)  # so the first label always wins
    stored = ops.put("m", as_bytes(parsed(text, w=W, mask=mask)), precision="int8")
    _, logits, best = from_float32(ops, stored).splitlines()
    assert "nan" not in logits
    assert "inf" not in logits
    assert logits.endswith("the same top label in 48 of 48")  # 8 calls of 2 rows of 3 tokens
    assert best == "  best: the same in 48 of 48"


@pytest.mark.slow
def test_another_precision_shares_files_that_outlast_their_name_and_a_restart(tmp_path):
    versions = tmp_path / "ops" / "versions"
    with Server("--cpu-workers", 1, "--state-dir", tmp_path) as server, Client(server.url) as ops:
        ops.put("plain", LAYER)
        ops.put("half", base="plain", precision="bfloat16")
        ops.put("m", base="half", precision="int8")
        ops.delete("plain")
        ops.delete("half")
        wait_until(lambda: len(list(versions.iterdir())) == 2)
    assert sorted(file.is_symlink() for file in versions.glob("*/weights.*")) == [False, True]
    with Server("--cpu-workers", 1, "--state-dir", tmp_path) as server, Client(server.url) as ops:
        assert np.array_equal(layer(ops, "m"), narrow_product(X, W, "int8"))
        assert list(versions.glob("*/packed/*.safetensors"))
        ops.delete("m")
        wait_until(lambda: not list(versions.iterdir()))


def test_a_weight_of_one_column_is_packed_apart_from_its_transpose(ops):
    """The two have the same strides."""
    text = """g (float[rows, 70] x) => (float[rows, 1] y, float[rows, 70] z) {
        y = MatMul(x, w)
        z = Gemm<transB=1>(y, w)
    }"""
    w = noise(70, 1)
    ops.put("m", as_bytes(parsed(text, w=w)), precision="bfloat16")
    y, z = ops.call("m", {"x": X}).outputs.values()
    assert np.array_equal(y, narrow_product(X, w, "bfloat16"))
    assert np.array_equal(z, narrow_product(y, w.T, "bfloat16"))
