"""Find inputs that a stored op accepts, and make an example call of them.

A graph declares no shapes, and a file may leave sizes free, so shapes are tried in turn. They are
made from the declared ones, the weights' sizes, and the numbers in each refusal.
"""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from opserve_kernels.dtypes import FLOATS, MAX_RANK, Shape, Spec
from opserve_kernels.errors import OpError
from opserve_kernels.graph.lists import dtype_at
from opserve_kernels.ir.builder import Builder
from opserve_kernels.ir.tensor import check_indexable
from opserve_kernels.ops.record import Op

Specs = dict[str, Spec]
Pattern = Sequence[int | str]  # text stands for a free size

# The search is bounded by work and not by time, so a busy machine finds the same sample. A unit is
# a node or a step, and this many take about half a second.
_WORK = 40_000
_WORK_PER_NODE = 32  # more for a large op, which must be lowered a few times
_WORK_PER_TRY = 4
_MOST_SIZES = 8
_COMMON_SIZES = (2, 1, 32, 8, 28, 224)
_LISTED_ELEMENTS = 1024
_QUOTED_SHAPE = re.compile(r"\[([^][]*)\]")
_NUMBER = re.compile(r"(?<![\w.])[0-9]{1,9}(?![\w.])")

_found: WeakKeyDictionary[Op, Specs | None] = WeakKeyDictionary()


class _Probe(Builder[Any]):
    nodes = 0  # how many have been started

    def begin_node(self, node: str) -> None:
        self.nodes += 1


class _Refusal(NamedTuple):
    nodes: int
    text: str

    @property
    def kind(self) -> tuple[int, str]:
        """Which check failed, whatever the sizes were."""
        return self.nodes, re.sub(r"[0-9]+", "", _QUOTED_SHAPE.sub("", self.text))


def _filled(pattern: Pattern, size: int, rows: int = 2) -> Shape:
    free = (rows, *[size] * len(pattern))
    return tuple(n if isinstance(n, int) else free[axis] for axis, n in enumerate(pattern))


def _size_in(text: str) -> int | str:
    return int(text) if _NUMBER.fullmatch(text) else text


class _Search:
    def __init__(self, op: Op) -> None:
        self._op = op
        self._attrs = op.parse_attrs(())
        self._work = _WORK + _WORK_PER_NODE * op.stored.node_count
        self._weight_sizes = [size for spec in op.stored.weights.values() for size in spec.shape]

    def run(self) -> Specs | None:
        """Depth first. A change is kept if lowering then fails later, or at another check."""
        op = self._op
        start = {
            name: Spec(declared.usual_dtype, _filled(op.stored.declared_shapes.get(name, "rc"), 2))
            for name, declared in op.inputs.items()
            if not declared.optional
        }
        path, seen = [(0, iter([start]))], set()
        while path and self._work > 0:
            reached, changes = path[-1]
            if (specs := next(changes, None)) is None:
                path.pop()
            elif (refusal := self._refusal(specs)) is None:
                return specs
            elif refusal.nodes >= reached and refusal.kind not in seen:
                seen.add(refusal.kind)
                path.append((refusal.nodes, self._changes(specs, refusal.text)))
        return None

    def _refusal(self, specs: Specs) -> _Refusal | None:
        probe, given = _Probe(), {**self._op.stored.weights, **specs}
        try:
            for name, spec in specs.items():
                check_indexable(name, spec.shape)
            self._op.lower(probe, self._attrs, {n: probe.tensor(*s) for n, s in given.items()})
        except OpError as error:
            self._weight_sizes += [size for w in probe.weights.values() for size in w.shape]
            self._weight_sizes = list(dict.fromkeys(self._weight_sizes))
            return _Refusal(probe.nodes, str(error))
        finally:
            self._work -= _WORK_PER_TRY + probe.nodes + len(probe.steps) + len(given) // 4
            probe.steps.clear()  # they refer back to the builder
        return None

    def _changes(self, specs: Specs, refusal: str) -> Iterator[Specs]:
        """Other inputs to try, with the likeliest first."""
        op, declared = self._op, self._op.stored.declared_shapes
        cause = refusal.rpartition("expected")[2]
        quoted = [list(map(_size_in, text.split(", "))) for text in _QUOTED_SHAPE.findall(cause)]
        patterns = [pattern for pattern in quoted if len(pattern) <= MAX_RANK]
        named = [*map(int, _NUMBER.findall(cause))]
        named += [math.prod(n for n in pattern if isinstance(n, int)) for pattern in patterns]
        sizes = [n for n in dict.fromkeys([*named, *self._weight_sizes]) if n > 2][:_MOST_SIZES]
        floats = tuple(name for name, spec in specs.items() if spec.dtype in FLOATS)
        others = tuple(name for name in specs if name not in floats)
        alone = [(name,) for name in specs]
        groups = list(filter(None, dict.fromkeys([tuple(specs), floats, others, *alone])))

        if "dtype" in cause:
            for dtype, group in itertools.product(re.findall(r"\w+", cause), groups):
                if all(dtype in op.inputs[name].dtypes for name in group):
                    yield specs | {name: Spec(dtype, specs[name].shape) for name in group}
        for rows in 2, 1:
            for size in dict.fromkeys([*_COMMON_SIZES, *sizes] if declared else []):
                yield {
                    name: Spec(dtype, _filled(declared.get(name, shape), size, rows))
                    for name, (dtype, shape) in specs.items()
                }
            for shape in dict.fromkeys(_shapes(rows, patterns, sizes, specs.values())):
                for group in groups:
                    if all(len(declared.get(name, shape)) == len(shape) for name in group):
                        yield specs | {name: Spec(specs[name].dtype, shape) for name in group}


def _shapes(
    rows: int, patterns: Sequence[Pattern], sizes: Sequence[int], present: Iterable[Spec]
) -> Iterator[Shape]:
    """Plausible shapes. Those that start with `rows` come first."""
    quoted = [_filled(pattern, 2, rows) for pattern in patterns]
    yield from (shape for shape in quoted if shape[:1] == (rows,))
    yield from ((rows, size) for size in sizes)
    yield from ((rows, *[2] * rank) for rank in range(5))
    every = list(dict.fromkeys([*sizes, *_COMMON_SIZES]))
    for shape in dict.fromkeys(spec.shape for spec in present):
        for axis, size in itertools.product(range(len(shape) - 1, 0, -1), every):
            yield (rows, *shape[1:axis], size, *shape[axis + 1 :])
        if len(shape) > 2:  # a square image
            yield from ((rows, *shape[1:-2], size, size) for size in every)
    yield from ((rows, 2, size) for size in sizes)
    if rows == 1:
        yield from quoted
        yield from (shape for size in sizes for shape in ((size,), (size, 2), (size, size)))
        yield ()


def sample_specs(op: Op) -> Specs | None:
    """Dtypes and shapes for a stored op's required inputs, on which it lowers, if a short search
    finds any. First axes have the size 2 where they can. The first call may take half a second."""
    if op not in _found:
        _found[op] = _of_gradient(op.derived_from) if op.derived_from else _Search(op).run()
    return _found[op]


def _of_gradient(forward: Op) -> Specs | None:
    if (specs := sample_specs(forward)) is None:
        return None
    probe, output = _Probe(), forward.outputs[0]
    given = {
        name: probe.tensor(*spec) for name, spec in {**forward.stored.weights, **specs}.items()
    }
    return specs | {
        f"{output}_grad": forward.lower(probe, forward.parse_attrs(()), given)[output].spec
    }


def _example_value(name: str, dtype: str) -> int:
    """0 is a valid index, and a mask of ones hides nothing."""
    return True if dtype == "bool" else int(dtype in FLOATS or "mask" in name.lower())


def example_inputs(op: Op) -> Mapping[str, Any]:
    """The inputs of a call to a stored op, as JSON: plain lists, if those are short and would be
    read as the right dtypes."""
    specs = sample_specs(op) or {}
    # Even an empty tensor takes a list for each element of its leading axes.
    items = sum(math.prod(size or 1 for size in spec.shape) for spec in specs.values())
    if items <= _LISTED_ELEMENTS and all(
        all(shape) and dtype == dtype_at(op, name, {}, "bool" if dtype == "bool" else "flags")
        for name, (dtype, shape) in specs.items()
    ):
        return {n: np.full(s.shape, _example_value(n, s.dtype)).tolist() for n, s in specs.items()}
    return {
        name: {"dtype": dtype, "shape": list(shape), "fill": _example_value(name, dtype)}
        for name, (dtype, shape) in specs.items()
    }
