"""Which weights are trained, what they start from, and what a model uses in their place."""

import hashlib
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from opserve_client._arrays import as_tensor
from opserve_client._clients import Client
from opserve_client._errors import invalid
from opserve_client._graph import Graph
from opserve_client._training.patterns import Names, Patterns
from opserve_client._types import TensorLike, Weight
from opserve_client._values import Value
from opserve_client.wire.message import FLOATS, Array, BareList, Ref, label, quote


class Trained(NamedTuple):
    """A tensor of the workspace that each step updates."""

    dtype: str
    shape: list[int]
    decays: bool
    start: Weight | Array | None  # None: what the workspace holds already


class Lora(NamedTuple):
    patterns: Names
    rank: int
    scale: float


def wide_dtype(dtype: str) -> Literal["float32", "float64"]:
    """The dtype that a weight is updated in. In 16 bits a small update would be rounded away."""
    return "float64" if dtype == "float64" else "float32"


def derived_seed(seed: int, purpose: object) -> int:
    """A seed of 48 bits, which survives a JSON reader that has only doubles."""
    digest = hashlib.blake2b(f"{seed} {purpose}".encode(), digest_size=6).digest()
    return int.from_bytes(digest, "little")


def stored_name(op: str, weight: str) -> str:
    """A weight's name in the workspace, where names may not contain commas."""
    return f"{op}/{weight}".replace(",", "%2C")


class Weights:
    """The weights to train. They are chosen while the loss is built, which shows what it uses."""

    def __init__(
        self, ops: Client, train: Names, freeze: Names, no_decay: Names, lora: Lora, seed: int
    ) -> None:
        self.trained: dict[str, Trained] = {}  # by their names in the workspace
        self.tuned: set[tuple[str, str]] = set()  # an op, and a weight that is trained or adapted
        self.of_workspace: list[str] = []  # those of `trained` that belong to no op
        self.fingerprints: dict[str, str] = {}  # of the stored ops that the loss uses
        self.lora = lora
        self._ops = ops
        self._seed = seed
        self._train, self._freeze = Patterns("train", train), Patterns("freeze", freeze)
        self._no_decay, self._adapt = (
            Patterns("no_decay", no_decay),
            Patterns("lora", lora.patterns),
        )
        self._descriptions: dict[str, dict[str, Any]] = {}

    def describe(self, spelling: str) -> dict[str, Any]:
        """An op's description. It is fetched once, which fixes the version used from then on."""
        if spelling not in self._descriptions:
            description = self._ops.describe(spelling)
            self._descriptions[spelling] = self._descriptions.setdefault(
                description["name"], description
            )
        return self._descriptions[spelling]

    def pinned(self, spelling: str) -> str:
        op = self.describe(spelling)
        return f"{op['name']}@{op['fingerprint']}" if "fingerprint" in op else spelling

    def consider_weight(self, op: str, weight: str) -> None:
        spec = self.describe(op)["weights"][weight]
        dtype, shape, name = spec["dtype"], spec["shape"], stored_name(op, weight)
        if dtype not in FLOATS:
            return
        # A single number in a stored graph is most likely a constant, such as an epsilon.
        is_trained = self._train.match(weight, op, exactly=not shape)
        is_adapted = len(shape) == 2 and self._adapt.match(weight, op)
        if self._freeze.match(weight, op) or not (is_trained or is_adapted):
            return
        self.tuned.add((op, weight))
        decays = not self._no_decay.match(weight, op)
        if not is_adapted:
            self.trained[name] = Trained(dtype, shape, decays, Weight(self.pinned(op), weight))
            return
        (rows, columns), rank, wide = shape, self.lora.rank, wide_dtype(dtype)
        random = np.random.default_rng(derived_seed(self._seed, name))
        a = random.uniform(-1, 1, (rows, rank)) / max(1, rows) ** 0.5
        for part, start in (("a", a), ("b", np.zeros((rank, columns)))):
            trained = Trained(wide, list(start.shape), decays, start.astype(wide))
            self.trained[f"{name}.lora_{part}"] = trained

    def consider_stored(
        self, read: list[str], held: Mapping[str, Any], new: Mapping[str, TensorLike]
    ) -> None:
        """Choose weights among the tensors that the loss `read`, of those that the workspace
        `held`.
        """
        read = [name for name in read if name not in self.trained]
        for name, tensor in new.items():
            if name not in read:
                raise invalid(
                    f"new_weights: expected a name that the loss reads with stored(), "
                    f"{quote(read)}, got {quote(name)}"
                )
            start = _float_array(name, tensor)
            self._train.match(name)
            decays = not self._no_decay.match(name)
            self.trained[name] = Trained(start.dtype.name, list(start.shape), decays, start)
        for name in read:
            if name in self.trained:
                continue
            if name not in held:
                raise invalid(f"{label(name)}: expected it in new_weights or in the workspace")
            dtype, shape = held[name]["dtype"], held[name]["shape"]
            if dtype not in FLOATS:
                continue
            is_trained, is_frozen = self._train.match(name), self._freeze.match(name)
            if is_trained and not is_frozen:
                self.trained[name] = Trained(dtype, shape, not self._no_decay.match(name), None)
        self.of_workspace = [name for name in read if name in self.trained]

    def check_choice(self) -> None:
        self._adapt.check_all_matched("the stored ops' matrices")
        self._train.check_all_matched("the float weights that the loss uses")
        self._freeze.check_all_matched("the float weights that the loss uses")
        self._no_decay.check_all_matched("the weights that are trained")
        if not self.trained:
            raise invalid("train: expected at least one weight to train, got none")

    def adapted(self) -> list[tuple[str, str]]:
        return sorted(pair for pair in self.tuned if stored_name(*pair) not in self.trained)

    def value(self, graph: Graph, op: str, weight: str) -> Value:
        """A tuned weight as the op takes it. With LoRA that is W + scale·A·B."""
        if (name := stored_name(op, weight)) in self.trained:
            return graph.stored(name)
        dtype = self.describe(op)["weights"][weight]["dtype"]
        change = (graph.stored(f"{name}.lora_a") * self.lora.scale) @ graph.stored(f"{name}.lora_b")
        base = graph.cast(Weight(self.pinned(op), weight), dtype=wide_dtype(dtype))
        return (base + change).astype(dtype)


def _float_array(name: str, tensor: TensorLike) -> Array:
    array = as_tensor(name, tensor)
    if isinstance(array, BareList):
        return np.array(array.values, np.float32).reshape(array.shape)
    if isinstance(array, Ref) or array.dtype.name not in FLOATS:
        got = "a ref" if isinstance(array, Ref) else array.dtype
        raise invalid(f"new_weights: {label(name)}: expected an array of floats, got {got}")
    return array
