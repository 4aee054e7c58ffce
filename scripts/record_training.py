"""Record PyTorch's losses in the runs that tests/training repeats with the SDK's trainer.

In an environment with torch and transformers, from the repository root:
python -m scripts.record_training
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn import functional

DATA = Path("tests/training/data")
STEPS = 20
random = np.random.default_rng(0)


def normal(*shape: int) -> Any:
    return random.normal(0, 0.5, shape).round(2)


def train(
    weights: dict[str, Any], loss_of: Callable[[int], Any], settings: dict[str, Any]
) -> dict[str, list[float]]:
    """The rate rises for four steps and then falls. Biases do not decay."""
    groups = [
        {"params": [w for name, w in weights.items() if name.endswith("bias")], "weight_decay": 0},
        {"params": [w for name, w in weights.items() if not name.endswith("bias")]},
    ]
    optimizer = torch.optim.AdamW(groups, settings["peak"], weight_decay=settings["weight_decay"])
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min((done + 1) / 4, (STEPS - done) / (STEPS - 4))
    )
    record: dict[str, list[float]] = {"losses": [], "norms": []}
    for step in range(STEPS):
        optimizer.zero_grad()
        (loss := loss_of(step)).backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), settings["max_norm"])
        optimizer.step()
        schedule.step()
        record["losses"].append(loss.item())
        record["norms"].append(norm.item())
    return record


def small_run() -> dict[str, Any]:
    """An MLP in float64, whose gradients are clipped in some steps and not in others."""
    settings = {"peak": 0.05, "weight_decay": 0.3, "max_norm": 0.35}
    first = {"one": normal(4, 6), "one.bias": normal(6), "two": normal(6, 5), "head": normal(5, 3)}
    x, labels = normal(STEPS, 5, 4), random.integers(3, size=(STEPS, 5))
    w = {name: torch.tensor(array, requires_grad=True) for name, array in first.items()}

    def loss_of(step: int) -> Any:
        hidden = functional.gelu(torch.tensor(x[step]) @ w["one"] + w["one.bias"]) @ w["two"]
        targets = torch.tensor(labels[step])
        return functional.cross_entropy(hidden @ w["head"], targets, label_smoothing=0.1)

    record = train(w, loss_of, settings)
    return {**settings, "first": first, "x": x, "labels": labels, **record, "last": w}


def minilm_run() -> dict[str, Any]:
    """All of MiniLM and a new head in float32, with no dropout, on two padded batches in turn."""
    settings = {"peak": 1e-4, "weight_decay": 0.01, "max_norm": 1.0}
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.BertModel.from_pretrained(name, add_pooling_layer=False).eval()
    head, labels = normal(384, 2).astype(np.float32), random.integers(2, size=(2, 8))
    ids = random.integers(2000, 29000, (2, 8, 12))
    ids *= np.arange(12) < random.integers(4, 13, (2, 8, 1))
    w = {**dict(model.named_parameters()), "head": torch.tensor(head, requires_grad=True)}

    def loss_of(step: int) -> Any:
        words, targets = torch.tensor(ids[step % 2]), torch.tensor(labels[step % 2])
        states = model(words, attention_mask=(words > 0).long()).last_hidden_state
        return functional.cross_entropy(states[:, 0] @ w["head"], targets, label_smoothing=0.1)

    record = train(w, loss_of, settings)
    return {**settings, "head": head.astype(float).round(2), "ids": ids, "labels": labels, **record}


def main() -> None:
    DATA.mkdir(exist_ok=True)
    for name, run in {"small": small_run(), "minilm": minilm_run()}.items():
        fields = {"source": f"PyTorch {torch.__version__}, by scripts/record_training.py", **run}
        lines = (f'"{k}": {json.dumps(v, default=lambda a: a.tolist())}' for k, v in fields.items())
        (DATA / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
