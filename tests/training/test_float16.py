"""float16 gives float32's gradients, within rounding."""

import numpy as np
import pytest

from opserve_client import Trainer
from tests.onnx.support import noise, parsed
from tests.training.support import bits, losses, slow

X = noise(512, 8).astype(np.float16)
ONE, TWO = noise(8, 16).astype(np.float16), (noise(16, 64) / 1024).astype(np.float16)


def put_model(ops, *, casts=False):
    """The mean of its 32,768 outputs sends back gradients that are below float16's least."""
    kept = "one = Cast<to = 10>(wide)" if casts else ""
    text = f"""g (float16[n, 8] x) => (float16[n, 64] y) {{
        {kept}
        product = MatMul(x, one)
        h = Tanh(product)
        y = MatMul(h, two)
    }}"""
    first = {"wide": ONE.astype(np.float32)} if casts else {"one": ONE}
    ops.put("base", parsed(text, **first, two=TWO).SerializeToString())


def loss(g):
    return g.call("base", {"x": g.input("x")})["y"] ** 2


@pytest.mark.parametrize(("name", "check_nan"), [("one", False), slow("wide", True)])
def test_small_gradients_do_not_underflow(ops, space, name, check_nan):
    put_model(ops, casts=name == "wide")
    x, one, two = (array.astype(float) for array in (X, ONE, TWO))
    h = np.tanh(x @ one)
    expected = x.T @ ((2 * (h @ two) / 32768) @ two.T * (1 - h**2))
    trainer = Trainer(ops, space, loss, learning_rate=1e-3, train=name, beta1=0)
    step = trainer.step({"x": X}, check_nan=check_nan)
    assert step.gradient_norm == pytest.approx(np.linalg.norm(expected), rel=2e-3)
    allowed = 2e-3 * abs(expected).max()
    np.testing.assert_allclose(space[f"base/{name}.moment1"], expected, atol=allowed)


@pytest.mark.slow
def test_a_step_that_overflows_is_run_again_and_the_run_resumes_to_the_same_bits(
    ops, space, tmp_path
):
    put_model(ops)
    trainer = Trainer(ops, space, loss, learning_rate=0.05)
    losses(trainer, [{"x": X}] * 2)
    assert (trainer.steps, space["trainer.loss_scale"] < 2**24) == (2, True)
    trainer.save(tmp_path / "run.safetensors")
    with ops.workspace() as other:
        loaded = Trainer(ops, other, loss, learning_rate=0.05)
        loaded.load(tmp_path / "run.safetensors")
        assert losses(loaded, [{"x": X}] * 2) == losses(trainer, [{"x": X}] * 2)
        assert bits(other.fetch()) == bits(space.fetch())


def test_a_gradient_that_is_infinite_at_any_scale_is_skipped(ops, space):
    space["w"] = np.float16([0, 4])
    trainer = Trainer(ops, space, lambda g: g.sqrt(g.stored("w")), learning_rate=1)
    with pytest.warns(UserWarning, match="skipped"):
        assert not trainer.step().applied
    assert space["trainer.loss_scale"] == 2**24
