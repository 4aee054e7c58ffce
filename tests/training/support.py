"""The MLP that PyTorch trained in data/small.json, as a stored op and a new head."""

import json
from pathlib import Path

import numpy as np
import pytest

from opserve_client import Graph, Trainer, warmup_then_decay
from tests.support import samples
from tests.support.server import ROOT


def recorded(name):
    return json.loads((Path(__file__).parent / "data" / f"{name}.json").read_text())


SMALL = recorded("small")
FIRST = {name: np.array(values) for name, values in SMALL["first"].items()}
BATCHES = [
    {"x": np.array(x), "labels": np.array(labels)}
    for x, labels in zip(SMALL["x"], SMALL["labels"], strict=True)
]
X = {"x": BATCHES[0]["x"]}


def put_mlp(ops, weights=FIRST, **options):
    g = Graph()
    hidden = g.gelu(g.input("x") @ g.stored("one") + g.stored("one.bias"))
    g.output(y=hidden @ g.stored("two"))
    with ops.workspace() as space:
        space.update(weights)
        return space.put("mlp", g, **options)


def classify(g, p=0):
    hidden = g.call("mlp", {"x": g.input("x")})["y"]
    return (g.dropout(hidden, p=p).out if p else hidden) @ g.stored("head")


def loss(g, p=0):
    return g.cross_entropy(classify(g, p), g.input("labels"), label_smoothing=0.1)


def loss_with_dropout(g):
    return loss(g, p=0.3)


def settings_of(run):
    """As scripts/record_training.py has them."""
    return {
        "learning_rate": warmup_then_decay(run["peak"], len(run["losses"]), warmup=4),
        "weight_decay": run["weight_decay"],
        "max_norm": run["max_norm"],
        "no_decay": "*bias",
    }


def trainer_in(ops, space, loss=loss, **options):
    usual = {"learning_rate": warmup_then_decay(0.05, 20, warmup=4)}
    return Trainer(ops, space, loss, **{**usual, "new_weights": {"head": FIRST["head"]}, **options})


def losses(trainer, batches):
    return [trainer.step(batch).loss for batch in batches]


def bits(tensors):
    return {name: (x.dtype, x.shape, x.tobytes()) for name, x in tensors.items()}


def manuals_write_back():
    page = (ROOT / "docs/fine-tuning.md").read_text()
    (block,) = (block for block in samples.blocks(page) if "def write_back" in block.code)
    exec(block.code, namespace := {})
    return namespace["write_back"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)
