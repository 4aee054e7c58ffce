"""A batch norm's statistics take no gradient, and in training mode follow the batches."""

import numpy as np
import pytest

from opserve_client import Graph, InvalidRequestError, Trainer
from tests.onnx.support import noise, parsed
from tests.training.support import bits, losses, slow

FIRST = {"scale": [1, 2], "shift": [0, 1], "mean": [0, 0], "variance": [0.002, 1]}
A, B = noise(6, 2) * 3 + 5, noise(3, 2)


def put_norm(ops, *, is_training):
    node = "y, m, v = BatchNormalization<training_mode = 1>"
    text = f"""g (float[n, 2] x) => (float[n, 2] y) {{
        {node if is_training else "y = BatchNormalization"}(x, scale, shift, mean, variance)
    }}"""
    file = parsed(text, **{name: np.float32(values) for name, values in FIRST.items()})
    ops.put("norm", file.SerializeToString())


def model(g, op="norm", port="x", **attrs):
    return g.call(op, {"x": g.input(port)}, attrs)["y"]


def after(*batches):
    """As PyTorch has it: a momentum of 0.1, and the unbiased variance."""
    mean, variance = np.array(FIRST["mean"]), np.array(FIRST["variance"])
    for x in batches:
        mean, variance = 0.9 * mean + 0.1 * x.mean(0), 0.9 * variance + 0.1 * x.var(0, ddof=1)
    return mean, variance


def assert_statistics(trainer, expected):
    found = [trainer.weights()[f"norm/{name}"] for name in ("mean", "variance")]
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_statistics_get_no_gradient(ops, space):
    put_norm(ops, is_training=False)
    trainer = Trainer(ops, space, lambda g: -abs(model(g)), learning_rate=1e-3)
    losses(trainer, [{"x": A}] * 4)
    trainer.publish("tuned", model)
    assert np.isfinite(ops.call("tuned", {"x": A}).outputs["out"]).all()
    assert (trainer.trained, trainer.frozen) == (
        ["norm/scale", "norm/shift"],
        ["norm/mean", "norm/variance"],
    )
    with ops.workspace() as other:
        assert Trainer(ops, other, model, learning_rate=1, train="*").trained == trainer.trained
        for train in ("variance", "*mean"):
            with pytest.raises(InvalidRequestError, match="statistic, which takes no gradient"):
                Trainer(ops, other, model, learning_rate=1, train=train)


@pytest.mark.parametrize("op", [slow("norm"), "wrapper"])
def test_steps_update_the_statistics_and_the_published_op_uses_them(ops, space, op):
    put_norm(ops, is_training=True)
    (g := Graph()).output(y=model(g))
    ops.put("wrapper", g)
    assert list(ops.call(op, {"x": A}).outputs) == ["y"]
    trainer = Trainer(ops, space, lambda g: model(g, op) ** 3, learning_rate=0.1, freeze="*mean")
    losses(trainer, [{"x": A}, {"x": B}])
    with pytest.warns(UserWarning, match="skipped"):
        trainer.step({"x": A * np.nan})
    trainer.publish("tuned", lambda g: model(g, op))
    (mean, variance), w = after(A, B), trainer.weights()
    expected = (A - mean) / np.sqrt(variance + 1e-5) * w["norm/scale"] + w["norm/shift"]
    for rows in (slice(None), slice(1)):
        answer = ops.call("tuned", {"x": A[rows]}).outputs["out"]
        np.testing.assert_allclose(answer, expected[rows], rtol=1e-5)
    assert_statistics(trainer, after(A, B))


@pytest.mark.slow
def test_each_call_updates_them_unless_it_is_a_test_or_has_one_row(ops, space):
    put_norm(ops, is_training=True)

    def loss(g):
        calls = model(g), model(g, port="b"), model(g, is_test=True), model(g, port="row")
        return sum(map(g.mean, calls))

    trainer = Trainer(ops, space, loss, learning_rate=0.1)
    trainer.step({"x": A, "b": B, "row": A[:1]})
    assert_statistics(trainer, after(A, B))


@pytest.mark.slow
def test_the_statistics_are_saved_with_the_run(ops, space, tmp_path):
    put_norm(ops, is_training=True)
    trainer = Trainer(ops, space, model, learning_rate=0.1)
    trainer.step({"x": A})
    trainer.save(tmp_path / "run.safetensors")
    with ops.workspace() as other:
        loaded = Trainer(ops, other, model, learning_rate=0.1)
        loaded.load(tmp_path / "run.safetensors")
        assert bits(Trainer(ops, other, model, learning_rate=0.1).weights()) == bits(
            trainer.weights()
        )
        assert_statistics(loaded, after(A))
