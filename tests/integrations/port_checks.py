"""`opserve check`'s default tolerances against large runs of Paddle's and PyTorch's CPU kernels.
scripts/check_integrations.sh runs these."""

import numpy as np
import paddle
import pytest
import torch
from torch.nn import functional

from opserve.cli.check_report import describe
from opserve_client._arrays import as_tensors
from opserve_kernels.checking.compare import Tolerance, compare
from scripts import record_paddle_ports
from tests.support.catalog import OPS


def assert_passes(name, attrs, inputs, outputs):
    op = OPS[name]
    used = op.parse_attrs(attrs.items()).as_used()
    draws = name in ("dropout", "rrelu")  # from the framework's own stream
    results = compare(op, inputs, used, outputs, Tolerance(), shares_seed=not draws)
    assert results.keys() == outputs.keys()
    for output, result in results.items():
        assert result.passed, f"{name} {attrs}: {describe(output, result)}"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_paddle_at_every_scale(monkeypatch, dtype):
    random = np.random.default_rng(0)
    scales = np.concatenate([np.full(200_000, 3), 10 ** random.uniform(-44, 37, 100_000)])
    x = (random.normal(size=scales.size) * scales).astype(dtype)
    monkeypatch.setattr(record_paddle_ports, "spread", lambda _: x)
    paddle.seed(0)
    for case in record_paddle_ports.cases(dtype):
        assert_passes(*case)


TORCH_OPS = [
    ("gelu", {}, {"x": (400, 500)}, functional.gelu),
    (
        "gelu",
        {"approximate": True},
        {"x": (400, 500)},
        lambda x: functional.gelu(x, approximate="tanh"),
    ),
    ("mul", {}, {"x": (30, 700), "y": (700, 20)}, torch.matmul),
    ("add", {}, {"x": (300, 200), "y": (200,)}, torch.add),
    ("multiply", {}, {"x": (300, 200), "y": (300, 200)}, torch.mul),
    ("sum", {"axis": 0}, {"x": (3000, 20)}, lambda x: x.sum(0)),
    ("mean", {"axis": 1}, {"x": (20, 3000)}, lambda x: x.mean(1)),
    ("softmax", {}, {"x": (100, 1000)}, lambda x: x.softmax(-1)),
]


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str
)
@pytest.mark.parametrize(
    ("name", "attrs", "shapes", "forward"), TORCH_OPS, ids=[o[0] for o in TORCH_OPS]
)
def test_pytorch(dtype, name, attrs, shapes, forward):
    torch.manual_seed(0)
    inputs = {n: (3 * torch.randn(shape)).to(dtype).requires_grad_() for n, shape in shapes.items()}
    out = forward(*inputs.values())
    assert_passes(name, attrs, as_tensors(inputs), as_tensors({"out": out}))
    out.backward(upstream := torch.randn_like(out))
    known = {**inputs, "out": out, "out_grad": upstream}
    saved = {n: known[n] for n in OPS[f"{name}_grad"].inputs}
    grads = {f"{n}_grad": tensor.grad for n, tensor in inputs.items()}
    assert_passes(f"{name}_grad", attrs, as_tensors(saved), as_tensors(grads))
