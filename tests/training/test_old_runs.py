"""What release 0.3.0 saved in format_1/ goes on as it did there.

That release trained every array, so these runs train a gain and a batch norm's statistics, keep a
tied table's two uses apart, and keep two equal scales together.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from opserve_client import Client, Trainer
from tests.training.support import losses

SAMPLE = Path(__file__).parent / "format_1"
EXPECTED = json.loads((SAMPLE / "expected.json").read_text())
BATCH = {"ids": np.array([0, 1, 2, 3, 4, 1]), "labels": np.array([1, 2, 3, 4, 0, 2])}


def model(g):
    return g.call("base", {"ids": g.input("ids")})["y"]


def loss(g):
    return g.cross_entropy(g.dropout(model(g), p=0.25).out, g.input("labels"))


def assert_goes_on(trainer):
    assert (trainer.steps, sorted(trainer.trained)) == (3, EXPECTED["trained"])
    np.testing.assert_allclose(losses(trainer, [BATCH] * 4), EXPECTED["later_losses"], rtol=1e-5)


@pytest.mark.slow
def test_a_saved_workspace_and_a_published_op(start_server, tmp_path):
    shutil.copytree(SAMPLE / "state", tmp_path / "state")
    with Client(start_server("--state-dir", tmp_path / "state", "--cpu-workers", 1).url) as ops:
        assert ops.describe("base")["fingerprint"] == EXPECTED["fingerprint"]
        answer = ops.call("tuned", {"ids": BATCH["ids"]}).outputs["out"]
        np.testing.assert_allclose(answer, EXPECTED["tuned"], atol=1e-5)
        space = ops.open_workspace(EXPECTED["workspace"])
        assert_goes_on(Trainer(ops, space, loss, learning_rate=0.02))


def test_a_saved_file_and_its_model_uploaded_again(ops, space, tmp_path):
    assert ops.put("base", SAMPLE / "base.onnx")["fingerprint"] == EXPECTED["fingerprint"]
    trainer = Trainer(ops, space, loss, learning_rate=0.02)
    assert trainer.trained == ["base/table", "base/first", "base/shift", "base/second"]
    assert trainer.load(SAMPLE / "run.safetensors") == {"epoch": "1"}
    assert "base/second" not in space
    trainer.save(tmp_path / "again.safetensors")
    assert_goes_on(trainer)
    trainer.load(tmp_path / "again.safetensors")
    assert_goes_on(trainer)


@pytest.mark.slow
def test_the_variance_that_such_a_run_trains_never_turns_negative(ops, space):
    ops.put("base", SAMPLE / "base.onnx")
    trainer = Trainer(ops, space, loss, learning_rate=2)
    trainer.load(SAMPLE / "run.safetensors")
    space["base/variance.moment1"] = np.ones(3, np.float32)
    assert trainer.step(BATCH).applied
    assert space["base/variance"].tolist() == pytest.approx([0, 0, 0])
    assert trainer.step(BATCH).applied
