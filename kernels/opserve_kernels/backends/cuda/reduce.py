"""Reductions as a few passes of one kernel, in an order that depends on the shape alone.

CuPy's reductions are not used: they flush subnormals, which changes an argmax, and on first use
they compile against the toolkit's headers.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import NamedTuple

from opserve_kernels.backends.cuda.render import THREADS, TYPES
from opserve_kernels.dtypes import Shape
from opserve_kernels.steps import Reduction

FAN_IN = 32  # the most terms that one thread combines


class Reducer(NamedTuple):
    reduction: Reduction
    source_dtype: str

    @property
    def dtype(self) -> str:
        return "float64" if self.reduction == "sum" else self.source_dtype


class Pass(NamedTuple):
    """Reduces [outer, terms, inner] to [outer, parts, inner]."""

    outer: int
    terms: int
    parts: int
    inner: int

    @property
    def size(self) -> int:
        return self.outer * self.parts * self.inner


def plan_passes(shape: Shape, axes: Sequence[int]) -> list[Pass]:
    """At least one pass, since even a reduction of nothing fills its result."""
    return list(_passes(shape, axes)) or [Pass(math.prod(shape), 1, 1, 1)]


def _passes(shape: Shape, axes: Sequence[int]) -> Iterator[Pass]:
    outer, inner = 1, math.prod(shape)
    for is_reduced, run in itertools.groupby(range(len(shape)), axes.__contains__):
        terms = math.prod(shape[axis] for axis in run)
        inner //= terms
        while is_reduced and terms > 1:
            parts = -(-terms // FAN_IN)
            yield Pass(outer, terms, parts, inner)
            terms = parts
        outer *= terms


def render_reducer(reducer: Reducer) -> str:
    adds, finds_place = (int(reducer.reduction == name) for name in ("sum", "argmax"))
    return f"""\
enum {{ THREADS = {THREADS}, ADDS = {adds}, FINDS_PLACE = {finds_place} }};
typedef {TYPES[reducer.source_dtype]} Source;
typedef {TYPES[reducer.dtype]} Value;
{(files(__package__) / "reduce.cuh").read_text()}"""
