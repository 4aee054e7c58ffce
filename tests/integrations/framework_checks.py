"""The SDK with real PyTorch, Paddle and JAX tensors. scripts/check_integrations.sh runs these."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import paddle
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from opserve_client import Client, Graph, InvalidRequestError
from opserve_client.wire.message import DTYPES, FLOATS

jax.config.update("jax_enable_x64", True)

X = np.arange(-12, 12).reshape(2, 3, 4) / 4  # exact in every float type
FRAMEWORKS = {
    "torch": lambda x, dtype: torch.tensor(x).to(getattr(torch, dtype)),
    "paddle": lambda x, dtype: paddle.to_tensor(x).astype(dtype),
    "jax": lambda x, dtype: jnp.asarray(x, dtype),
}
VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x[1].T,
    "strided": lambda x: x[:, 1:, ::2],
    "scalar": lambda x: x[1, 2, 3],
    "empty": lambda x: x[:, :0],
}


@pytest.fixture(params=FRAMEWORKS)
def make(request):
    return FRAMEWORKS[request.param]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_every_float_type_and_view(ops, make, dtype, view):
    out = ops.scale(view(make(X, dtype)), scale=2)
    assert_array_equal(out, np.asarray(2 * view(X), DTYPES[dtype]), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tensors_that_require_gradients_are_sent_and_left_as_they_were(ops, server, dtype):
    in_torch, in_paddle = (FRAMEWORKS[name](X, dtype) for name in ("torch", "paddle"))
    in_torch.requires_grad, in_paddle.stop_gradient = True, False
    with Client(server.url, format="json") as as_json:
        for client in (ops, as_json):
            assert_array_equal(client.add(in_torch * 2, in_paddle).astype(float), 3 * X)
    assert (in_torch.requires_grad, in_torch.dtype) == (True, getattr(torch, dtype))
    assert (in_paddle.stop_gradient, in_paddle.dtype) == (False, getattr(paddle, dtype))


def test_masks_indices_and_attributes(ops, make):
    mask, indices = make(np.array([1, 0]), "bool"), make(np.array([1, 0]), "int32")
    assert ops.dropout_grad(mask=mask, out_grad=[1, 1]).tolist() == [2, 0]
    assert ops.one_hot(indices, num_classes=2).tolist() == [[0, 1], [1, 0]]
    assert ops.scale([2], scale=make(np.array(0.25), "float32")).tolist() == [0.5]


def test_workspaces_and_graphs(ops, make):
    graph = Graph()
    graph.output(sum=graph.add(graph.input("x"), graph.stored("w")))
    with ops.workspace() as workspace:
        workspace["w"] = make(X, "bfloat16")
        reply = workspace.run(graph, {"x": make(X, "bfloat16")})
    assert_array_equal(reply.outputs["sum"], (2 * X).astype(DTYPES["bfloat16"]), strict=True)


def test_results_go_back_into_pytorch_and_agree_with_it(ops):
    layer = torch.nn.Linear(4, 5, bias=False)
    x = torch.tensor(X[0], dtype=torch.float32)
    out = torch.from_numpy(ops.gelu(ops.mul(x, layer.weight.T)))
    assert_allclose(out, torch.nn.functional.gelu(layer(x)).detach(), atol=1e-5)
    doubled = ops.scale(torch.ones(1, dtype=torch.bfloat16).expand(3), scale=2)
    assert torch.from_numpy(doubled.view("int16")).view(torch.bfloat16).tolist() == [2, 2, 2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_tensor_that_is_not_plain_cpu_memory_is_refused_by_name(ops, dtype):
    for tensor in (
        torch.ones(2, dtype=dtype, device="meta"),
        torch.eye(2, dtype=dtype).to_sparse(),
    ):
        with pytest.raises(InvalidRequestError, match="x: expected an array in CPU memory"):
            ops.gelu(tensor)


def test_the_sdk_imports_no_framework(server):
    program = (
        f"import sys, opserve_client; opserve_client.Client({server.url!r}).gelu([1]);"
        "sys.exit(' '.join({'torch', 'paddle', 'jax'} & set(sys.modules)) or 0)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
