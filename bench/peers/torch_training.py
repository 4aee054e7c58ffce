"""Fine-tune MiniLM in eager PyTorch, one step for each line of standard input.

It imports nothing but PyTorch and safetensors, since its process's memory is measured.
"""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from safetensors.torch import load_file
from torch.nn import functional

LAYERS, HEADS = 6, 12


def states(w: dict[str, Any], batch: dict[str, Any], inner: float) -> Any:
    """BERT as transformers runs it. `inner` is its dropout."""

    def linear(x: Any, name: str) -> Any:
        return functional.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])

    def norm(x: Any, name: str) -> Any:
        weight, bias = w[f"{name}.LayerNorm.weight"], w[f"{name}.LayerNorm.bias"]
        return functional.layer_norm(x, weight.shape, weight, bias, 1e-12)

    def embed(indices: Any, kind: str) -> Any:
        return functional.embedding(indices, w[f"embeddings.{kind}_embeddings.weight"])

    words, mask = batch["input_ids"], batch["attention_mask"]
    x = embed(words, "word") + embed(batch["token_type_ids"], "token_type")
    x = norm(x + embed(torch.arange(words.shape[1]), "position"), "embeddings")
    x, attends = functional.dropout(x, inner), mask.bool()[:, None, None]
    for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
        query, key, value = (
            linear(x, f"{layer}.attention.self.{part}").unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for part in ("query", "key", "value")
        )
        mixed = functional.scaled_dot_product_attention(query, key, value, attends, inner)
        mixed = linear(mixed.transpose(1, 2).flatten(2), f"{layer}.attention.output.dense")
        x = norm(functional.dropout(mixed, inner) + x, f"{layer}.attention.output")
        hidden = functional.gelu(linear(x, f"{layer}.intermediate.dense"))
        hidden = functional.dropout(linear(hidden, f"{layer}.output.dense"), inner)
        x = norm(hidden + x, f"{layer}.output")
    return x


def _loss(
    w: dict[str, Any], batch: dict[str, Any], inner: float, last: float, smooth: float
) -> Any:
    """`last` is the head's dropout."""
    x, mask = states(w, batch, inner), batch["attention_mask"]
    pooled = (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    logits = functional.dropout(pooled, last) @ w["head"]
    return functional.cross_entropy(logits, batch["labels"], label_smoothing=smooth)


def _prepare(given: dict[str, Any]) -> tuple[Callable[[], float], float]:
    """A step, and the first loss with no dropout."""
    weights = {
        name: tensor.clone().requires_grad_()
        for name, tensor in load_file(given["weights"]).items()
        if "position_ids" not in name and "pooler" not in name
    }
    weights["head"] = torch.tensor(given["head"], requires_grad=True)
    batch = {name: torch.tensor(rows) for name, rows in given["batch"].items()}
    optimizer = torch.optim.AdamW(weights.values(), lr=given["rate"], fused=True)

    def step() -> float:
        loss = _loss(weights, batch, given["inner_dropout"], given["dropout"], given["smoothing"])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), given["max_norm"])
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    with torch.no_grad():
        return step, float(_loss(weights, batch, 0, 0, given["smoothing"]))


def main() -> None:
    torch.set_num_threads(int(sys.argv[2]))
    step, loss = _prepare(json.loads(sys.stdin.readline())[0])
    print(json.dumps([os.getpid(), loss]), flush=True)
    for _ in sys.stdin:
        print(json.dumps(step()), flush=True)


if __name__ == "__main__":
    main()
