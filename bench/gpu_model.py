"""An encoder with MiniLM's shapes and random weights, as a program and for PyTorch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from opserve_kernels.compiler.program import Program
from opserve_kernels.dtypes import HostArray, spec_of
from opserve_kernels.graph.lower import lower
from opserve_kernels.graph.model import Graph, Node
from opserve_kernels.ops.attrs import Attrs
from opserve_kernels.ops.registry import builtin_ops

OPS = builtin_ops()
EPSILON = 1e-12


class Encoder(NamedTuple):
    layers: int = 6
    width: int = 384
    heads: int = 12
    words: int = 30522

    def inputs(self, batch: int, length: int) -> dict[str, HostArray]:
        """The tokens, and the weights."""
        random, width = np.random.default_rng(0), self.width
        linears = dict.fromkeys(("query", "key", "value", "mix"), (width, width))
        linears |= {"up": (width, 4 * width), "down": (4 * width, width)}
        shapes: dict[str, tuple[int, ...]] = {"table": (self.words, width)}
        for layer in range(self.layers):
            for name, shape in linears.items():
                shapes |= {f"{name}{layer}": shape, f"{name}{layer}.bias": shape[1:]}
            for name in ("mix", "down"):
                shapes |= {f"{name}{layer}.{part}": (width,) for part in ("gain", "shift")}
        weights = {
            name: random.standard_normal(shape, np.float32) / shape[0] ** (0.5 * (len(shape) > 1))
            for name, shape in shapes.items()
        }
        return {"tokens": random.integers(self.words, size=(batch, length)), **weights}

    def program(self, inputs: Mapping[str, HostArray]) -> tuple[Program, list[Attrs]]:
        nodes: list[Node] = []
        attrs: list[Attrs] = []

        def add(op: str, *reads: str, **given: object) -> str:
            attrs.append(OPS[op].parse_attrs(given.items()))
            ports, name = tuple(zip(OPS[op].inputs, reads, strict=False)), f"node{len(nodes)}"
            nodes.append(Node(op, ports, (("out", name),), attrs[-1].structure()))
            return name

        def linear(x: str, name: str) -> str:
            return add("add", add("matmul", x, name), f"{name}.bias")

        def residual(x: str, change: str, name: str) -> str:
            total = add("add", linear(change, name), x)
            return add("layer_norm", total, f"{name}.gain", f"{name}.shift", epsilon=EPSILON)

        x = add("embedding", "tokens", "table")
        for layer in range(self.layers):
            parts = (linear(x, f"{name}{layer}") for name in ("query", "key", "value"))
            heads = [add("reshape", part, shape=[0, 0, self.heads, -1]) for part in parts]
            x = residual(
                x, add("reshape", add("attention", *heads), shape=[0, 0, -1]), f"mix{layer}"
            )
            x = residual(x, add("gelu", linear(x, f"up{layer}")), f"down{layer}")
        specs = {name: spec_of(array) for name, array in inputs.items()}
        return lower(OPS, Graph(tuple(nodes), (x,)), attrs, specs), attrs

    def in_pytorch(self, torch: Any, tensors: Mapping[str, Any]) -> Any:
        functional = torch.nn.functional

        def linear(x: Any, name: str) -> Any:
            return functional.linear(x, tensors[name].T, tensors[f"{name}.bias"])

        def residual(x: Any, change: Any, name: str) -> Any:
            gain, shift = tensors[f"{name}.gain"], tensors[f"{name}.shift"]
            return functional.layer_norm(linear(change, name) + x, gain.shape, gain, shift, EPSILON)

        x = functional.embedding(tensors["tokens"], tensors["table"])
        for layer in range(self.layers):
            parts = (linear(x, f"{name}{layer}") for name in ("query", "key", "value"))
            heads = [part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts]
            mixed = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
            x = residual(x, mixed, f"mix{layer}")
            x = residual(x, functional.gelu(linear(x, f"up{layer}")), f"down{layer}")
        return x
