"""Export tiny models with both of PyTorch's exporters, and record how PyTorch trains each one.

In an environment with torch, transformers and onnxscript, from the repository root:
python -m scripts.record_exports
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
import transformers
from torch.nn import functional

from scripts.export_models import Inputs, Source, drop_notes, from_pytorch

FOLDER = Path("tests/training/exports")
STEPS, RATE, WORDS, CLASSES = 6, 0.01, 20, 3
SMALL = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
TRAINING = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}


class Case(NamedTuple):
    build: Callable[[], Any]
    inputs: Callable[[Any, int, int], Inputs]  # of a random generator, a batch size and a length
    options: dict[str, dict[str, Any]] = {"": {}, "-legacy": {}}  # noqa: RUF012
    is_fresh: bool = False  # its norms and biases are still all equal


def words(random: Any, batch: int, length: int) -> Inputs:
    ids = random.integers(1, WORDS, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def images(random: Any, batch: int, _: int) -> Inputs:
    return {"pixel_values": random.normal(0.5, 1, (batch, 3, 8, 8)).astype(np.float32)}


def bert() -> Any:
    config = transformers.BertConfig(
        vocab_size=WORDS, max_position_embeddings=8, **SMALL, **NO_DROPOUT
    )
    return transformers.BertForMaskedLM(config)


def albert() -> Any:
    """Its two layers share their parameters."""
    sizes = {"vocab_size": WORDS, "max_position_embeddings": 8, "embedding_size": 4}
    return transformers.AlbertForMaskedLM(transformers.AlbertConfig(**sizes, **SMALL, **NO_DROPOUT))


def gpt2() -> Any:
    sizes = {"vocab_size": WORDS, "n_embd": 8, "n_head": 2, "n_layer": 2, "n_positions": 8}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, use_cache=False))


def llama() -> Any:
    options = {"vocab_size": WORDS, "num_key_value_heads": 1, "tie_word_embeddings": True}
    config = transformers.LlamaConfig(**options, **SMALL, use_cache=False)
    return transformers.LlamaForCausalLM(config)


def vit() -> Any:
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_labels=CLASSES, **SMALL)
    return transformers.ViTForImageClassification(config)


def resnet() -> Any:
    sizes = {"embedding_size": 4, "hidden_sizes": [4, 6], "depths": [1, 1], "num_labels": CLASSES}
    config = transformers.ResNetConfig(**sizes, layer_type="basic")
    return transformers.ResNetForImageClassification(config)


CASES = {
    "bert": Case(bert, words),
    "albert": Case(albert, words),
    "gpt2": Case(gpt2, words),
    "gpt2-fresh": Case(gpt2, words, {"-legacy": {}}, is_fresh=True),
    "llama": Case(llama, words),
    "vit": Case(vit, images),
    # The newer exporter writes every batch norm for inference.
    "resnet": Case(resnet, images, {"": {"optimize": False}, "-legacy": TRAINING}),
}


def record(name: str, case: Case, options: dict[str, Any]) -> None:
    torch.manual_seed(0)
    module, random = case.build(), np.random.default_rng(0)
    for parameter in module.parameters():
        if parameter.ndim > 1 or not case.is_fresh:
            parameter.data += 0.2 * torch.randn_like(parameter)
    with tempfile.TemporaryDirectory() as scratch:
        source = Source(module, [case.inputs(random, *size) for size in ((2, 3), (3, 4))], "logits")
        path = Path(scratch, "model.onnx")
        from_pytorch(source, path, is_legacy=name.endswith("-legacy"), **options)
        drop_notes(model := onnx.load(path))
    onnx.save(model, FOLDER / f"{name}.onnx")
    module.train("training" in options)

    def logits_of(inputs: Inputs) -> Any:
        return module(**{key: torch.from_numpy(x) for key, x in inputs.items()}).logits

    optimizer, inputs = torch.optim.AdamW(module.parameters(), RATE), case.inputs(random, 4, 5)
    labels: Any = None
    losses, norms = [], []
    for _ in range(STEPS):
        optimizer.zero_grad()
        logits = logits_of(inputs).flatten(0, -2)
        labels = random.integers(logits.shape[1], size=len(logits)) if labels is None else labels
        (loss := functional.cross_entropy(logits, torch.from_numpy(labels))).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(module.parameters(), 1).item())
        losses.append(loss.item())
        optimizer.step()
    module.eval()
    results = {"losses": losses, "norms": norms, "logits": logits_of(inputs).detach().numpy()}
    count = sum(parameter.numel() for parameter in module.parameters())
    np.savez_compressed(FOLDER / f"{name}.npz", labels=labels, count=count, **inputs, **results)


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    for name, case in CASES.items():
        for style, options in case.options.items():
            record(name + style, case, options)
            print("recorded", name + style, flush=True)


if __name__ == "__main__":
    main()
