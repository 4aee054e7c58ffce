"""Random graphs, which are evaluated one op at a time as they are built."""

import random

import numpy as np

from opserve_kernels.local import run_on
from opserve_kernels.ops import OPS
from tests.graphs.support import node


class RandomGraph:
    """Every value feeds `total`, and all shapes broadcast to (rows, columns)."""

    def __init__(self, seed, dtype, length, backend, *, casts=True):
        self._random, self._rng = random.Random(seed), np.random.default_rng(seed)
        self._dtype, self._backend, self._casts = dtype, backend, casts
        self.nodes, self.inputs, self.values = [], {}, {}
        rows, columns = self._random.choice([(3, 5), (6, 6), (1, 9), (23, 47)])
        shapes = [(), (columns,), (rows, 1), (1, columns), (rows, columns), (rows, columns)]
        self.leaves = [self._input(shape) for shape in shapes]
        usable = list(self.leaves)
        while len(self.nodes) < length:
            x = self._random.choice(usable[-3:])
            usable.append(self._grow(x, self._random.choice(usable)))
        read = {name for n in self.nodes for name in n["inputs"].values()}
        total, *loose = (name for name in reversed(usable[len(shapes) :]) if name not in read)
        for name in loose:
            total = self._add("add", f"{total} {name}")
        self.total = total

    def sample_of_values(self):
        """Which values are stored decides what a kernel may overwrite, so it is random too."""
        return self._random.sample(sorted(self.values), self._random.randrange(4))

    def _call(self, op, inputs, attrs):
        return run_on(self._backend, OPS[op], inputs, attrs, None, {})

    def _input(self, shape):
        name = f"input{len(self.inputs)}"
        array = np.asarray(self._rng.normal(0, 1, shape)).astype(self._dtype)
        array.flags.writeable = False
        self.inputs[name] = self.values[name] = array
        return name

    def _add(self, op, reads, **attrs):
        writes = [f"{port}{len(self.nodes)}" for port in OPS[op].outputs]
        self.nodes.append(node(op, reads, " ".join(writes), **attrs))
        inputs = {port: self.values[name] for port, name in self.nodes[-1]["inputs"].items()}
        self.values.update(zip(writes, self._call(op, inputs, attrs).values(), strict=True))
        return writes[-1 if op == "cross_entropy_with_softmax" else 0]

    def _grow(self, x, other):
        add, choose, shape = self._add, self._random.choice, self.values[x].shape
        key = {"seed": self._random.getrandbits(64), "is_test": choose([False, False, True])}
        mode = choose(["upscale_in_train", "downscale_in_infer"])
        axis = choose(range(-len(shape), len(shape))) if shape else None
        choices = [
            lambda: add("add", f"{x} {other}"),
            lambda: add("multiply", f"{other} {x}"),
        ] * 2 + [
            lambda: add("gelu", x, approximate=choose([False, True])),
            lambda: add("scale", x, scale=self._random.uniform(-1, 1), bias=0.3),
            lambda: add("dropout", x, p=0.3, mode=mode, axis=choose([None, axis]), **key),
            # The bias keeps a dropped 0 off rrelu's corner, where there is no derivative.
            lambda: add("rrelu", add("scale", x, bias=-0.1), **key),
        ]
        if self._casts:
            through = choose(["float16", "bfloat16", "float32", "float64"])
            choices.append(lambda: add("cast", add("cast", x, dtype=through), dtype=self._dtype))
        if shape:
            choices += [
                lambda: add("label_smooth", x, epsilon=0.2),
                lambda: add("softmax", x, axis=axis),
                lambda: add(choose(["sum", "mean"]), x, axis=choose([None, axis]), keepdim=True),
                lambda: add("cross_entropy_with_softmax", f"{x} {self._input(shape)}"),
            ]
        if len(shape) == 2:
            choices.append(lambda: add("mul", f"{x} {self._weight(shape[1])}"))
        return choose(choices)()

    def _weight(self, size):
        self.leaves.append(self._input((size, size)))
        return self.leaves[-1]

    def gradients_op_by_op(self):
        """The backward pass as a caller would write it, with one call for each gradient op."""
        found = {self.total: np.ones_like(self.values[self.total])}
        for n in reversed(self.nodes):
            rule = OPS[n["op"] + "_grad"]
            known = {port: self.values[v] for port, v in (n["inputs"] | n["outputs"]).items()}
            known |= {f"{port}_grad": found[v] for port, v in n["outputs"].items() if v in found}
            results = self._call(rule.name, {p: known[p] for p in rule.inputs}, n["attrs"])
            for port, name in n["inputs"].items():
                if (gradient := results.get(f"{port}_grad")) is not None:
                    if name in found:
                        gradient = self._call("add", {"x": found[name], "y": gradient}, {})["out"]
                    found[name] = gradient
        return {
            f"{name}@GRAD": found.get(name, np.zeros_like(self.inputs[name]))
            for name in self.leaves
        }
