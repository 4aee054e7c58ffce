"""A real service with plug-ins."""

import os
import shutil
import signal

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo

from opserve_client import Client, OpserveError
from tests.plugins.references import CASES, EXAMPLE, FORMULAS, inputs_for, swish, true_values
from tests.support.server import Server, wait_until
from tests.support.simulated_gpu.machine import Machine


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    return Machine(tmp_path_factory.mktemp("gpus"))


@pytest.fixture(scope="module")
def service(machine):
    """It has a simulated GPU too, if CuPy is installed."""
    flags = ("--device", "auto", "--cpu-workers", 1, "--plugin", EXAMPLE, "--plugin", FORMULAS)
    with Server(*flags, env=machine.environment()) as started:
        yield started


@pytest.fixture(scope="module")
def interpreter(tmp_path_factory):
    """Its plug-ins come from the environment, and one is edited once it has started."""
    copy = shutil.copy(EXAMPLE, tmp_path_factory.mktemp("plugins") / "copy.py")
    with Server("--cpu-backend", "numpy", env={"OPSERVE_PLUGIN": f"{copy},{FORMULAS}"}) as started:
        copy.write_text(copy.read_text().replace("x * sigmoid", "x + sigmoid"))
        yield started


def client_of(request, backend):
    if backend == "cuda":
        pytest.importorskip("cupy", reason="the pool looks for CuPy before it starts a GPU worker")
    server = request.getfixturevalue("interpreter" if backend == "numpy" else "service")
    return Client(server.url, device="cuda" if backend == "cuda" else "cpu")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("backend", ["numpy", "llvm", "cuda"])
@pytest.mark.slow
def test_results_and_gradients_agree_with_mpmath(request, backend, name, dtype):
    dtype = bfloat16 if dtype == "bfloat16" else np.dtype(dtype)
    inputs, attrs, epsilon = inputs_for(name, dtype), CASES[name][1], float(finfo(dtype).eps)
    with client_of(request, backend) as ops:
        reply = ops.call(name, inputs, attrs)
        upstream = {"out_grad": np.full(7, -2, dtype)}
        gradients = ops.call(f"{name}_grad", inputs | upstream, attrs).outputs
    assert reply.backend == backend
    expected = {f"{by}_grad": -2 * true_values(name, inputs, by) for by in inputs}
    expected["out"] = true_values(name, inputs)
    tolerance = epsilon if epsilon > 1e-4 else 16 * epsilon
    for output, got in (reply.outputs | gradients).items():
        assert got.dtype == dtype
        np.testing.assert_allclose(got.astype(float), expected.pop(output), tolerance, tolerance)
    assert not expected


def test_the_side_that_where_does_not_choose_leaves_the_gradient_alone(request):
    with client_of(request, "numpy") as ops:
        reply = ops.call("softplus_grad", {"x": [0, 1000], "out_grad": [1, 1]})
    assert reply.outputs["x_grad"].tolist() == [0.5, 1]


def test_a_comparison_gives_bools_and_inputs_broadcast(request):
    with client_of(request, "llvm") as ops:
        out = ops.call("is_near", {"x": [[0], [1]], "y": [0.25, 1]}).outputs["out"]
    assert (out.dtype, out.tolist()) == (bool, [[True, False], [False, True]])


def test_an_attribute_with_no_default_is_required(request):
    with client_of(request, "llvm") as ops, pytest.raises(OpserveError, match="offset: this attr"):
        ops.call("arithmetic", {"x": [1], "y": [1]})


def test_a_new_attribute_value_compiles_nothing(request, machine):
    x = np.array([-1, 2], np.float32)
    with client_of(request, "cuda") as ops:
        ops.call("swish", {"x": x})
        before = machine.counts()
        for beta in (0.5, -3):
            out = ops.call("swish", {"x": x}, {"beta": beta}).outputs["out"]
            np.testing.assert_allclose(out, [float(swish(v, beta)) for v in (-1, 2)], 1e-6)
    assert machine.counts()["load"] == before["load"]


def test_nodes_fuse_and_have_gradients(request, service, machine):
    pytest.importorskip("cupy")
    nodes = [
        {"op": "swish", "inputs": {"x": "x"}, "attrs": {"beta": 2}, "outputs": {"out": "a"}},
        {"op": "swiglu", "inputs": {"gate": "a", "up": "w"}, "outputs": {"out": "b"}},
    ]
    graph = {"inputs": {"x": [-1, 2], "w": [3]}, "nodes": nodes}
    reply = service.http.post(
        "/graph", json=graph | {"backward": "b", "outputs": ["w@GRAD"], "device": "cpu"}
    )
    expected = [float(swish(swish(x, 2))) for x in (-1, 2)]
    np.testing.assert_allclose(reply.json()["outputs"]["w@GRAD"]["data"], [sum(expected)], 1e-6)
    before = machine.counts()["launch"]
    reply = service.http.post("/graph", json=graph | {"outputs": ["b"], "device": "cuda"})
    np.testing.assert_allclose(reply.json()["outputs"]["b"]["data"], 3 * np.array(expected), 1e-6)
    assert machine.counts()["launch"] == before + 1


def test_it_is_described_and_is_a_v2_model(service):
    info = service.http.get("/ops/swish").json()
    assert (info["summary"], info["gradient"]) == ("A smooth gate on x.", "swish_grad")
    assert [(attr["name"], attr["default"]) for attr in info["attrs"]] == [("beta", 1)]
    assert {"/ops/swish", "/ops/arithmetic_grad"} < {
        *service.http.get("/openapi.json").json()["paths"]
    }
    x = {"name": "x", "datatype": "FP32", "shape": [1], "data": [2]}
    request = {"inputs": [x], "parameters": {"beta": 0, "device": "cpu"}}
    assert service.http.post("/v2/models/swish/infer", json=request).json()["outputs"][0][
        "data"
    ] == [1]


def test_a_restarted_worker_ignores_an_edit_to_the_file(interpreter):
    (first,) = (worker["pid"] for worker in interpreter.workers())
    os.kill(first, signal.SIGKILL)
    wait_until(lambda: interpreter.workers()[0]["pid"] not in (first, None))
    with Client(interpreter.url) as ops:
        assert ops.call("swish", {"x": [4]}, {"beta": 0}).outputs["out"].tolist() == [2]
