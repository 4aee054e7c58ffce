"""What the generic tests need to know about an op. Each file in records/ fills this in."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.ops.accuracy import FLOATS, Near, assert_near, widen


class Sample(NamedTuple):
    shapes: Mapping[str, tuple[int, ...]] | None = None  # None: the record's usual ones
    attrs: Mapping[str, object] = {}  # on top of the record's


class Refusal(NamedTuple):
    argument: str  # that the error must name
    shapes: Mapping[str, tuple[int, ...] | None] = {}  # in place of the usual; None leaves one out
    attrs: Mapping[str, object] = {}


def with_attrs(**attrs):
    return Sample(None, attrs)


@dataclass(frozen=True)
class Record:
    # (inputs' dtype, /, **inputs, *, **attrs) to a Near for each output. Its defaults are the op's.
    reference: Callable
    outputs: Sequence[str] = ("out",)
    attrs: Mapping[str, object] = field(default_factory=dict)  # in every call
    samples: Sequence[Sample] = ()  # besides the usual call
    refusals: Sequence[Refusal] = ()
    shapes: Callable | None = None  # the inputs' shapes, given a main shape. None: all are that.
    values: Mapping[str, Callable] = field(default_factory=dict)  # makes an input of normal draws
    least_rank: int = 0
    dtypes: Sequence[str] = FLOATS
    elementwise: bool = True

    def shapes_for(self, shape=(3, 5)):
        if self.shapes:
            return self.shapes(shape)
        parameters = inspect.signature(self.reference).parameters.values()
        inputs = (p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
        return {p.name: shape for p in inputs if p.default is p.empty}

    def inputs(self, dtype, shapes=None, *, special=False):
        """Read-only random arrays. With `special`, a third of the elements are edge values."""
        rng = np.random.default_rng(0)
        info = ml_dtypes.finfo(dtype)
        least = float(info.smallest_subnormal)
        edges = np.array([np.inf, 0, least, 5 * least, float(info.smallest_normal), 1, np.nan])
        arrays = {}
        for name, shape in (shapes or self.shapes_for()).items():
            draws = rng.normal(0, 2, shape)
            if special:
                chosen = np.copysign(rng.choice(edges, shape), draws)
                draws = np.where(rng.random(shape) < 1 / 3, chosen, draws)
            array = np.asarray(self.values.get(name, np.asarray)(draws))
            arrays[name] = array.astype(dtype) if array.dtype == float else array
            arrays[name].flags.writeable = False
        return arrays

    def expect(self, dtype, inputs, attrs):
        wide = {name: widen(a) if a.dtype.name in FLOATS else a for name, a in inputs.items()}
        with np.errstate(all="ignore"):
            results = self.reference(dtype, **wide, **attrs)
        return dict(
            zip(self.outputs, [results] if isinstance(results, Near) else results, strict=True)
        )

    def verify(self, call, dtype, sample=None, *, special=False):
        """Hold `call(inputs, attrs)` to the reference, and check that it leaves its inputs be."""
        shapes, attrs = sample or Sample()
        inputs, attrs = self.inputs(dtype, shapes, special=special), {**self.attrs, **attrs}
        before = {name: array.tobytes() for name, array in inputs.items()}
        got = call(inputs, attrs)
        assert list(got) == list(self.outputs), list(got)
        for name, near in self.expect(dtype, inputs, attrs).items():
            assert_near(got[name], near, dtype, f"{name} of {sample}")
        assert before == {name: array.tobytes() for name, array in inputs.items()}
