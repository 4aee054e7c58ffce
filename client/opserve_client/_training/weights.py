"""Which weights are trained, what they start from, and what a model uses in their place."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from opserve_client._arrays import as_tensor
from opserve_client._errors import invalid
from opserve_client._graph import Graph
from opserve_client._training.patterns import Patterns
from opserve_client._training.survey import Float, Survey
from opserve_client._types import TensorLike, Weight
from opserve_client._values import Value
from opserve_client.wire.message import FLOATS, Array, BareList, Ref, label, quote

_USED = "the float weights that the loss uses"


class Trained(NamedTuple):
    """A tensor of the workspace that each step updates."""

    dtype: str
    shape: list[int]
    decays: bool
    start: Weight | Array | None  # None: what the workspace holds already
    is_variance: bool = False  # a batch norm's, which only a run without roles trains
    padding_row: int | None = None  # it gets no gradient


class Choice(NamedTuple):
    """What the user asked for."""

    train: Patterns | None  # None: the default
    freeze: Patterns
    no_decay: Patterns
    lora: Patterns
    lora_rank: int
    lora_alpha: float
    new: Mapping[str, Array]
    seed: int
    accumulate: int


def wide_dtype(dtype: str) -> Literal["float32", "float64"]:
    """The dtype that a weight is updated in. In 16 bits a small update would be rounded away."""
    return "float64" if dtype == "float64" else "float32"


def derived_seed(seed: int, purpose: object) -> int:
    """A seed of 48 bits, which survives a JSON reader that has only doubles."""
    digest = hashlib.blake2b(f"{seed} {purpose}".encode(), digest_size=6).digest()
    return int.from_bytes(digest, "little")


def stored_name(name: str) -> str:
    """A weight's name in the workspace, where names may not contain commas."""
    return name.replace(",", "%2C")


def factor_names(name: str) -> tuple[str, str]:
    """Those of the matrices that adapt a weight: the one that starts random, and the other."""
    return f"{stored_name(name)}.lora_a", f"{stored_name(name)}.lora_b"


def is_factor(name: str) -> bool:
    """Whether a text model's weight is one of an adapter's."""
    return name.endswith((".lora_A.weight", ".lora_B.weight"))


def own_specs(
    read: Sequence[str], held: Mapping[str, Any], new: Mapping[str, Array]
) -> dict[str, dict[str, Any]]:
    """The floats that the loss `read`, of the `new` ones and those that the workspace `held`."""
    if unread := [name for name in new if name not in read]:
        raise invalid(
            f"new_weights: expected a name that the loss reads with stored(), {quote(read)}, got "
            f"{quote(unread[0])}"
        )
    specs = {**held, **{n: {"dtype": x.dtype.name, "shape": x.shape} for n, x in new.items()}}
    return {
        name: {"dtype": specs[name]["dtype"], "shape": list(specs[name]["shape"])}
        for name in read
        if name in specs and specs[name]["dtype"] in FLOATS
    }


class Weights:
    """The weights to train.

    `by_role` is false for a run that was saved before weights had roles. It took every array of the
    ops that the loss itself calls for a parameter, and each for a separate one.
    """

    def __init__(
        self, survey: Survey, own: Mapping[str, Any], choice: Choice, *, by_role: bool
    ) -> None:
        self.survey, self.by_role, self.accumulate = survey, by_role, choice.accumulate
        self.lora_rank, self.lora_alpha = choice.lora_rank, choice.lora_alpha
        self.lora_scale = choice.lora_alpha / choice.lora_rank
        self.trained: dict[str, Trained] = {}  # by their names in the workspace
        self.tuned: dict[str, Float] = {}  # all that their ops are given, by their own names
        self.adapted: set[str] = set()
        self.tied: dict[str, str] = {}  # each to the weight that it is a second use of
        of_ops = survey.floats()
        taken = {stored_name(f.name) for f in of_ops}
        floats = of_ops + [
            _own_float(name, spec, survey.uses[name], choice.new.get(name))
            for name, spec in own.items()
            if name not in taken and name.rpartition(".lora_")[0] not in taken
        ]
        self.running = {f.name: f for f in of_ops if f.is_running and f.is_used}
        self._choose(floats if by_role else _without_roles(floats), choice)
        self.frozen = [f.name for f in floats if f.name in self.adapted or f.name not in self.tuned]
        self.tuned |= self.running
        # A frozen copy must be given its own value, or it would follow its tuned original.
        copies = [f for f in of_ops if by_role and f.original in self.tuned]
        self._parted = {f.name: f for f in copies if f.name not in self.tuned}
        self.tuned |= self._parted
        running = set(map(stored_name, self.running))
        self.learned = {name: w for name, w in self.trained.items() if name not in running}
        self._used = [f.name for f in floats if f.is_used]

    @functools.cached_property
    def is_adapter(self) -> bool:
        """Whether all that the run changes is linear layers of text models, by LoRA."""
        return all(name in self.adapted and each.layer for name, each in self.tuned.items())

    def check_some_are_trained(self) -> None:
        if not self.trained:
            raise invalid(
                "train: expected at least one weight to train, got none; name some of "
                f"{_USED}, {quote(self._used)}"
            )

    def _choose(self, floats: list[Float], choice: Choice) -> None:
        matrices = [f for f in floats if f.op and len(f.shape) == 2]
        if choice.lora and matrices and all(f.is_text and is_factor(f.name) for f in matrices):
            raise invalid(
                f"lora: expected none, since {matrices[0].op} is an adapter, whose own matrices "
                "are trained further"
            )
        adapted = choice.lora.picking(matrices, "the stored ops' matrices")
        if choice.train is None:
            # A loss that has no layer can only mean the tensors that it reads.
            chosen = {f.name for f in floats if f.is_parameter}
            chosen, offered = chosen or {f.name for f in floats if not f.op}, floats
        else:
            chosen = choice.train.picking(floats, _USED)
            matched = choice.train.matching(floats, _USED).union(adapted, choice.new)
            offered = [f for f in floats if f.name in matched]
        frozen = choice.freeze.matching(floats, _USED).difference(choice.new)
        offered = [f for f in offered if f.name not in frozen]
        undecayed = choice.no_decay.matching(offered, "the weights that are trained")
        used = {f.name for f in floats if f.is_used}
        whole = {f.name for f in floats} - adapted
        tied = {f.name: f.tied_to for f in floats if f.tied_to and f.name in whole}
        tied = {name: first for name, first in tied.items() if first in whole}
        for names in (chosen, frozen, undecayed, used):  # what holds for one use holds for all
            names.update([first for name, first in tied.items() if name in names])
            names.update([name for name, first in tied.items() if first in names])
        wanted = (((chosen | adapted) & used) - frozen).union(choice.new)
        self.tied = {name: first for name, first in tied.items() if name in wanted}
        for each in (f for f in floats if f.name in wanted):
            name, decays = stored_name(each.name), each.name in used and each.name not in undecayed
            self.tuned[each.name] = each
            if each.name in adapted:
                self.adapted.add(each.name)
                self.trained |= _adapters(each, decays, choice)
            elif each.name not in self.tied:
                dtype = "float32" if each.is_text else each.dtype
                self.trained[name] = Trained(
                    dtype, each.shape, decays, each.start, each.is_variance, each.padding_row
                )

    def derived(self) -> list[str]:
        """The tuned weights that the workspace does not hold, since they are made from others."""
        return sorted([*self.adapted, *self.tied, *self._parted])

    def value(self, graph: Graph, name: str, *, is_formed: bool = False) -> Value:
        """A tuned weight as the op takes it. With LoRA that is W + scale·A·B. A text model's sum
        that `is_formed` is float32, since 16 bits would round most of the change away."""
        if name in self.tied:
            first = self.value(graph, self.tied[name])
            return first.T if self.tuned[name].is_transposed else graph.scale(first, scale=1)
        if name not in self.adapted and name not in self._parted:
            return graph.stored(stored_name(name))
        weight, (a, b) = self.tuned[name], factor_names(name)
        assert weight.start is not None
        if name in self._parted:
            return graph.scale(weight.start, scale=1)
        start: Value | Weight | Array = weight.start
        if weight.is_text:  # its matrices are [outputs, inputs], so PEFT's product is B·A
            a, b, start = b, a, graph.cast(start, dtype="float32") if is_formed else start
        return graph.add_low_rank(start, graph.stored(a), graph.stored(b), scale=self.lora_scale)


def _own_float(
    name: str, spec: Mapping[str, Any], use: Mapping[str, Any], start: Array | None
) -> Float:
    is_parameter = use["role"] == "parameter" or start is not None
    kind = spec["dtype"], spec["shape"]
    is_statistic = use["role"] in ("mean", "variance")
    return Float(name, (name,), *kind, is_parameter, is_statistic, use["used"], start)


def _without_roles(floats: Sequence[Float]) -> list[Float]:
    return [
        f._replace(
            is_parameter=bool(f.shape) or not f.op,
            is_used=True,
            is_statistic=False,
            tied_to=None,
            padding_row=None,
        )
        for f in floats
        if f.is_listed or not f.op
    ]


def _adapters(matrix: Float, decays: bool, choice: Choice) -> dict[str, Trained]:
    rank, wide = choice.lora_rank, wide_dtype(matrix.dtype)
    rows, columns = matrix.shape[::-1] if matrix.is_text else matrix.shape
    random = np.random.default_rng(derived_seed(choice.seed, stored_name(matrix.name)))
    a = random.uniform(-1, 1, (rows, rank)) / max(1, rows) ** 0.5
    if (row := matrix.padding_row) is not None:
        a[row] = 0
    a, b = a.astype(wide), np.zeros((rank, columns), wide)
    if matrix.is_text:
        a, b = a.T.copy(), b.T.copy()
    first, second = factor_names(matrix.name)
    return {
        first: Trained(wide, list(a.shape), decays, a, padding_row=row),
        second: Trained(wide, list(b.shape), decays, b),
    }


def float_array(name: str, tensor: TensorLike) -> Array:
    array = as_tensor(name, tensor)
    if isinstance(array, BareList):
        return np.array(array.values, np.float32).reshape(array.shape)
    if isinstance(array, Ref) or array.dtype.name not in FLOATS:
        got = "a ref" if isinstance(array, Ref) else array.dtype
        raise invalid(f"new_weights: {label(name)}: expected an array of floats, got {got}")
    return array
