"""The nodes that follow a loss: its gradients, clipping, and AdamW."""

import functools
import operator
from typing import NamedTuple

import numpy as np

from opserve_client._graph import Graph
from opserve_client._training.state import LOSS_SCALE, STEPS, optimizer_names
from opserve_client._training.weights import Trained, Weights, stored_name, wide_dtype
from opserve_client._values import Value

# Values that change at each step are tensors, so the service can reuse its parsed graph.
RATE, EXPECTED_STEPS = "trainer.rate", "trainer.expected_steps"
RESCALE = "trainer.rescale"  # what the loss scale is multiplied by, before this step uses it
LOSS, NORM = "trainer.loss", "trainer.gradient_norm"


class Optimizer(NamedTuple):
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float
    max_norm: float | None


def add_update(g: Graph, loss: Value, weights: Weights, options: Optimizer) -> None:
    running = set(map(stored_name, weights.running))
    trained = {name: weight for name, weight in weights.trained.items() if name not in running}
    scale = None
    if weights.survey.has_float16:
        # Small gradients underflow in float16, so they are found for a multiple of the loss. It is
        # a power of two, which rounds nothing.
        scale = g.clip(g.stored(LOSS_SCALE) * g.input(RESCALE), min=2.0**-14, max=2.0**40)
        g.keep(LOSS_SCALE, scale)
        loss = loss.astype("float64")
    loss = g.mean(loss)
    gradients = g.gradients(loss if scale is None else loss * scale, map(g.stored, trained))
    gradients = [_unpadded(g, *pair) for pair in zip(gradients, trained.values(), strict=True)]
    norm = g.sqrt(functools.reduce(operator.add, (_sum_of_squares(g, each) for each in gradients)))
    norm = norm if scale is None else norm / scale
    wide_dtypes = dict.fromkeys(wide_dtype(weight.dtype) for weight in trained.values())
    rates = {dtype: g.input(RATE).astype(dtype) for dtype in wide_dtypes}
    # A norm of 0 gives ∞, and so 1.
    factor = None if options.max_norm is None else g.clip(options.max_norm / norm, max=1)
    if scale is not None:
        factor = (1 if factor is None else factor) / scale
    factors = {} if factor is None else {dtype: factor.astype(dtype) for dtype in wide_dtypes}

    steps = g.stored(STEPS)
    for (name, weight), gradient in zip(trained.items(), gradients, strict=True):
        wide, names = wide_dtype(weight.dtype), optimizer_names(name, weight)
        gradient = gradient if weight.dtype == wide else gradient.astype(wide)
        param, moment1, moment2 = map(g.stored, names)
        results = g.adamw(
            param,
            gradient * factors[wide] if factors else gradient,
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
        updated = g.clip(results.param_out, min=0) if weight.is_variance else results.param_out
        for kept, result in zip(names, (updated, *results[1:]), strict=True):
            g.keep(kept, result)
        if weight.dtype != wide:
            g.keep(name, updated.astype(weight.dtype))

    g.keep(STEPS, steps + 1)
    g.output(**{STEPS: steps, LOSS: loss, NORM: norm})
    # These two are kept as well, so that they can be read if the reply is lost.
    g.keep(LOSS, loss)
    g.keep(NORM, norm)
    # A restore makes a workspace's versions repeat, so `if_version` alone does not fix the step.
    g.keep_if(g.isfinite(loss) & g.isfinite(norm) & (steps == g.input(EXPECTED_STEPS)))


def _unpadded(g: Graph, gradient: Value, weight: Trained) -> Value:
    if weight.padding_row is None:
        return gradient
    is_padding = g.one_hot(np.array([weight.padding_row]), num_classes=weight.shape[0]).T > 0
    return g.where(is_padding, 0, gradient)


def _sum_of_squares(g: Graph, gradient: Value) -> Value:
    """In float64, the square of a narrower float neither overflows nor underflows."""
    wide = gradient.astype("float64")
    return g.sum(wide * wide)
