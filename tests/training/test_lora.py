"""What a LoRA step computes, and what it spares."""

import numpy as np
import pytest
import safetensors

from opserve_client import Client, OpserveError, Trainer
from tests.onnx.support import parsed

SIDE, RANK, ALPHA = 512, 4, 6
RANDOM = np.random.default_rng(0)
W = {name: RANDOM.normal(size=(SIDE, SIDE)) / SIDE**0.5 for name in ("one", "two")}
X = RANDOM.normal(size=(3, SIDE))
LAYERS = f"""
    layers (double[N, {SIDE}] x) => (double[N, {SIDE}] y) {{
        first = MatMul(x, one)
        hidden = Tanh(first)
        y = Gemm <transB = 1> (hidden, two)
    }}"""


def loss(g):
    y = g.call("layers", {"x": g.input("x")})["y"]
    return y * y


def full_formula(factors):
    one, two = (
        W[name] + ALPHA / RANK * factors[f"layers/{name}.lora_a"] @ factors[f"layers/{name}.lora_b"]
        for name in W
    )
    return np.mean((np.tanh(X @ one) @ two.T) ** 2)


@pytest.mark.slow
def test_a_step_reads_the_packed_weights_and_makes_no_matrix_of_their_size(start_server, tmp_path):
    server = start_server("--state-dir", tmp_path, "--max-result-bytes", W["one"].nbytes - 1)
    with Client(server.url) as ops, ops.workspace() as space:
        ops.put("layers", parsed(LAYERS, **W).SerializeToString())
        options = {"lora_rank": RANK, "lora_alpha": ALPHA, "beta1": 0, "max_norm": None}
        trainer = Trainer(ops, space, loss, learning_rate=0, lora="*", **options)
        factors = {name: RANDOM.normal(size=space[name].shape) / 16 for name in trainer.trained}
        space.update(factors)
        assert trainer.step({"x": X}).loss == pytest.approx(full_formula(factors), rel=1e-12)
        gradients = {name: space[f"{name}.moment1"] for name in factors}
        with pytest.raises(OpserveError, match="max-result-bytes"):
            space.run(trainer.graph(loss), {"x": X})  # it forms each sum, as `publish` does

    assert len(gradients) == 4
    for name, gradient in gradients.items():
        step = RANDOM.normal(size=gradient.shape) * 1e-6
        up, down = (full_formula(factors | {name: factors[name] + s}) for s in (step, -step))
        assert (gradient * step).sum() == pytest.approx((up - down) / 2, rel=1e-6), name
    files = tmp_path.glob("ops/versions/*/packed/*.safetensors")
    keys = (key for file in files for key in safetensors.safe_open(file, "numpy").offset_keys())
    # Only a backward pass reads `two` as it is stored.
    assert {key.rpartition(" ")[0] for key in keys} == {"one plain", "two transposed", "two plain"}
