"""Full fine-tuning of a real model, which these tests download."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from opserve_client import Client, Trainer
from tests.training.support import bits, losses, recorded, settings_of

RUN = recorded("minilm")
pytestmark = pytest.mark.slow


def loss(g):
    ids = g.input("ids")
    tokens = {"input_ids": ids, "attention_mask": (ids > 0).astype(int), "token_type_ids": ids * 0}
    logits = g.call("minilm", tokens)["last_hidden_state"][:, 0] @ g.stored("head")
    return g.cross_entropy(logits, g.input("labels"), label_smoothing=0.1)


def trained_on(server):
    batches = [
        {key: np.array(RUN[key][step % 2]) for key in ("ids", "labels")} for step in range(20)
    ]
    with Client(server.url) as ops, ops.workspace() as space:
        ops.put("minilm", hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
        trainer = Trainer(ops, space, loss, new_weights={"head": RUN["head"]}, **settings_of(RUN))
        return losses(trainer, batches), bits(trainer.weights())


def test_twenty_steps_follow_pytorchs_loss_with_the_same_bits_at_any_thread_count(start_server):
    one, three = (trained_on(start_server("--cpu-workers", 1, "--threads", n)) for n in (1, 3))
    assert RUN["losses"][-1] < RUN["losses"][0] / 2
    np.testing.assert_allclose(one[0], RUN["losses"], rtol=0, atol=1e-3)
    assert one[0] == three[0]
    assert [name for name in one[1] if one[1][name] != three[1][name]] == []
