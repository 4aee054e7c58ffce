"""The nodes that follow a loss: its gradients, clipping, and AdamW."""

import functools
import operator
from collections.abc import Mapping
from typing import NamedTuple

from opserve_client._graph import Graph
from opserve_client._training.state import STEPS, optimizer_names
from opserve_client._training.weights import Trained, wide_dtype
from opserve_client._values import Value

# Values that change at each step are tensors, so the service can reuse its parsed graph.
RATE, EXPECTED_STEPS = "trainer.rate", "trainer.expected_steps"
LOSS, NORM = "trainer.loss", "trainer.gradient_norm"


class Optimizer(NamedTuple):
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float
    max_norm: float | None


def add_update(g: Graph, loss: Value, trained: Mapping[str, Trained], options: Optimizer) -> None:
    loss = g.mean(loss)
    gradients = g.gradients(loss, map(g.stored, trained))
    norm = g.sqrt(functools.reduce(operator.add, (_sum_of_squares(g, each) for each in gradients)))
    wide_dtypes = dict.fromkeys(wide_dtype(weight.dtype) for weight in trained.values())
    rates = {dtype: g.input(RATE).astype(dtype) for dtype in wide_dtypes}
    clips = {}
    if (limit := options.max_norm) is not None:
        clip = g.clip(limit / norm, max=1)  # a norm of 0 gives ∞, and so 1
        clips = {dtype: clip.astype(dtype) for dtype in wide_dtypes}

    steps = g.stored(STEPS)
    for (name, weight), gradient in zip(trained.items(), gradients, strict=True):
        wide, names = wide_dtype(weight.dtype), optimizer_names(name, weight)
        gradient = gradient if weight.dtype == wide else gradient.astype(wide)
        param, moment1, moment2 = map(g.stored, names)
        results = g.adamw(
            param,
            gradient * clips[wide] if clips else gradient,
            moment1,
            moment2,
            rate_factor=rates[wide],
            steps_before=steps,
            learning_rate=1,
            step=1,
            beta1=options.beta1,
            beta2=options.beta2,
            epsilon=options.epsilon,
            weight_decay=options.weight_decay if weight.decays else 0,
        )
        for kept, result in zip(names, results, strict=True):
            g.keep(kept, result)
        if weight.dtype != wide:
            g.keep(name, results.param_out.astype(weight.dtype))

    g.keep(STEPS, steps + 1)
    g.output(**{STEPS: steps, LOSS: loss, NORM: norm})
    # These two are kept as well, so that they can be read if the reply is lost.
    g.keep(LOSS, loss)
    g.keep(NORM, norm)
    # A restore makes a workspace's versions repeat, so `if_version` alone does not fix the step.
    g.keep_if(g.isfinite(loss) & g.isfinite(norm) & (steps == g.input(EXPECTED_STEPS)))


def _sum_of_squares(g: Graph, gradient: Value) -> Value:
    """In float64, the square of a narrower float neither overflows nor underflows."""
    wide = gradient.astype("float64")
    return g.sum(wide * wide)
