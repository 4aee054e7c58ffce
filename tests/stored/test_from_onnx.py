"""ONNX files stored as ops, through plain HTTP and Triton's client."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import tritonclient.http as triton
from numpy.testing import assert_array_equal

from tests.integrations.test_triton_client import connect, inputs, refusal
from tests.onnx.support import parsed
from tests.stored.support import (
    B,
    W,
    X,
    call,
    delete_all,
    dense,
    dense_gradients,
    dense_onnx,
    outputs_of,
    put,
    store,
    stored_names,
)
from tests.support.wire import assert_problem


@pytest.fixture(scope="module")
def version(server):
    """It is not 1 where another module has used the name on this server."""
    reply = put(server, "dense", dense_onnx())
    assert reply.status_code == 201
    yield str(reply.json()["version"])
    delete_all(server)


@pytest.fixture(scope="module")
def served(server, version):
    return server


def test_it_runs_at_any_size_that_the_file_leaves_free(served):
    for x in (X, X[:1]):
        assert outputs_of(call(served, "dense", x=x)) == {"y": dense(x).tolist()}
    assert_problem(call(served, "dense", x=[[1, 2, 3]]), 422, "invalid_request", "x", "[1, 3]")


def test_a_weight_of_another_rank_is_not_broadcast(served):
    assert_problem(call(served, "dense", x=X, b=B[:, None]), 422, "invalid_request", "rank of [3]")


def test_its_initializers_are_weights_with_gradients(served):
    weights = outputs_of(served.http.get("/ops/dense/weights?encoding=list"))
    assert weights == {"w": W.tolist(), "b": B.tolist()}
    node = {"op": "dense", "inputs": {"x": "x", "w": "w"}, "outputs": {"y": "y"}}
    given = {"x": X.tolist(), "w": (-W).tolist()}
    graph = {"inputs": given, "nodes": [node], "backward": "y", "outputs": ["y", "w@GRAD"]}
    assert outputs_of(served.http.post("/graph", json=graph)) == {
        "y": dense(w=-W).tolist(),
        "w@GRAD": dense_gradients(w=-W)["w"].tolist(),
    }


def test_the_example_in_the_interactive_docs_runs(served):
    operation = served.http.get("/openapi.json").json()["paths"]["/ops/dense"]["post"]
    example = operation["requestBody"]["content"]["application/json"]["example"]
    got = outputs_of(served.http.post("/ops/dense", json=example))
    assert got == {"y": dense(np.float32(example["inputs"]["x"])).tolist()}


def test_tritons_client_drives_it(served, version):
    with connect(served) as client:
        metadata = client.get_model_metadata("dense")
        assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 2]}]
        assert metadata["outputs"] == [{"name": "y", "datatype": "FP32", "shape": [-1, 3]}]
        assert client.get_model_config("dense")["input"][0]["dims"] == [-1, 2]
        assert client.is_model_ready("dense", version)
        assert "dense" in [model["name"] for model in client.get_model_repository_index()]
        for binary in (True, False):
            wanted = [triton.InferRequestedOutput("y", binary)]
            result = client.infer("dense", inputs(binary, x=X), version, wanted)
            assert_array_equal(result.as_numpy("y"), dense(), strict=True)
        assert_array_equal(client.infer("dense", inputs(x=X, w=-W)).as_numpy("y"), dense(w=-W))
        assert refusal(client.infer, "dense", inputs(x=X), f"{version}0")[0] == 404


@pytest.mark.slow
def test_bare_lists_take_their_inputs_dtypes(served):
    text = """pick (int32[n] ids, double[n] gains) => (double[n] y) {
        picked = Gather(table, ids)
        y = Mul(picked, gains)
    }"""
    model = parsed(text, table=np.float64([0.1, 0.2]))
    store(served, "pick", model, headers={"content-type": "application/octet-stream"})
    assert outputs_of(call(served, "pick", ids=[1, 0], gains=[3, 3])) == {"y": [0.2 * 3, 0.1 * 3]}


def test_another_content_type_is_refused(served):
    reply = put(served, "other", dense_onnx(), headers={"content-type": "text/html"})
    assert_problem(reply, 415, "unsupported_media_type", "application/onnx")


def test_every_missing_operator_is_listed(served, version):
    model = parsed("odd (float[2, 2] x) => (float y) { a = Acosh(x) y = Det(a) }")
    assert_problem(put(served, "dense", model), 422, "invalid_request", "Acosh", "Det")
    assert outputs_of(call(served, f"dense@{version}", x=X)) == {"y": dense().tolist()}


@pytest.mark.slow
def test_a_path_in_an_upload_is_not_opened(served, tmp_path):
    model, data = dense_onnx(), tmp_path / "w.bin"
    data.write_bytes(W.tobytes())
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], str(data))
    model.graph.initializer[0].ClearField("raw_data")
    assert_problem(put(served, "outside", model), 422, "invalid_request", "external")


@pytest.mark.slow
def test_bad_uploads_disturb_no_other_caller(served):
    huge = "huge (float[1] x) => (float[a, b] y) { c = ConstantOfShape(sizes) y = Add(c, x) }"
    uploads = [
        b"",
        b"<html>Not found</html>",
        dense_onnx().SerializeToString()[:-40],
        np.random.default_rng(0).bytes(1 << 20),
        parsed("cycle (float[1] x) => (float[1] y) { a = Add(x, y) y = Relu(a) }"),
        parsed(huge, sizes=np.int64([1 << 40, 1 << 40])),
    ]
    before = stored_names(served), served.workers()
    with ThreadPoolExecutor(len(uploads)) as threads:
        replies = [threads.submit(put, served, "bad", upload) for upload in uploads]
        while not all(reply.done() for reply in replies):
            assert outputs_of(call(served, "dense", x=X)) == {"y": dense().tolist()}
    for reply in replies:
        assert_problem(reply.result(), 422, "invalid_request")
    assert (stored_names(served), served.workers()) == before
