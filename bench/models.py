"""The data of the graph benchmarks, which opserve and PyTorch both start from."""

from itertools import pairwise

import numpy as np

from bench.cases import CLASSES, Array

WIDTHS, BATCH, RATE = (784, 1024, 1024, 10), 256, 1e-4


def chain_inputs() -> dict[str, Array]:
    random = np.random.default_rng(0)
    shapes = {"x": ((4 << 20) // CLASSES, CLASSES), "gain": (CLASSES,), "bias": (CLASSES,)}
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def mlp_weights() -> dict[str, Array]:
    random, weights = np.random.default_rng(0), {}
    for layer, shape in enumerate(pairwise(WIDTHS)):
        weights[f"w{layer}"] = random.standard_normal(shape, np.float32) / shape[0] ** 0.5
        weights[f"b{layer}"] = np.zeros(shape[1], np.float32)
    return weights


def mlp_batch() -> dict[str, Array]:
    random = np.random.default_rng(1)
    images = random.standard_normal((BATCH, WIDTHS[0]), np.float32)
    return {"images": images, "labels": random.integers(WIDTHS[-1], size=BATCH)}


MINILM_ONNX = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"


def tokens(batch: int, length: int) -> Array:
    """Whole words of MiniLM's vocabulary, with no padding."""
    return np.random.default_rng(0).integers(2000, 29000, (batch, length))


def sentences(batch: int, length: int) -> dict[str, Array]:
    words = tokens(batch, length)
    return {"input_ids": words, "attention_mask": np.ones_like(words), "token_type_ids": 0 * words}
