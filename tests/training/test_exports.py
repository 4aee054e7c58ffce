"""With the defaults, an exported model ends where PyTorch does.

scripts/record_exports.py made the files. A name that ends in -legacy is the older exporter's.
"""

from pathlib import Path

import numpy as np
import pytest

from opserve_client import Trainer

FOLDER = Path(__file__).parent / "exports"
NAMES = sorted(path.stem for path in FOLDER.glob("*.onnx"))
# PyTorch trains these, but nothing in the file tells them from constant tables.
UNTOLD = ["*cls_token", "*position_embeddings"]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_losses_gradients_and_the_published_op_are_pytorchs(ops, space, name):
    run = dict(np.load(FOLDER / f"{name}.npz"))
    ops.put("base", FOLDER / f"{name}.onnx")
    inputs = {n: run[n] for n in ("input_ids", "attention_mask", "pixel_values") if n in run}

    def model(g):
        return g.call("base", {port: g.input(port) for port in inputs})["logits"]

    def loss(g):
        return g.cross_entropy(model(g).reshape(-1, run["logits"].shape[-1]), g.input("labels"))

    train = ["*", *UNTOLD] if name.startswith("vit") else None
    trainer = Trainer(ops, space, loss, learning_rate=0.01, train=train)
    assert sum(trainer.weights()[each].size for each in trainer.trained) == run["count"]
    steps = [trainer.step({**inputs, "labels": run["labels"]}) for _ in run["losses"]]
    np.testing.assert_allclose([step.loss for step in steps], run["losses"], rtol=2e-4)
    np.testing.assert_allclose([step.gradient_norm for step in steps], run["norms"], rtol=2e-3)
    trainer.publish("tuned", model)
    np.testing.assert_allclose(ops.call("tuned", inputs).outputs["out"], run["logits"], atol=1e-3)
    alone = ops.call("tuned", {port: x[:1] for port, x in inputs.items()}).outputs["out"]
    np.testing.assert_allclose(alone, run["logits"][:1], atol=1e-3)
