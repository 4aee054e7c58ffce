"""Arrays here are [batch, heads, length, size], with key and value repeated for each query head."""

import math

import numpy as np

from tests.ops import philox
from tests.ops.accuracy import WIDE, Near, epsilon, floor, sum_to
from tests.ops.record import Record, Refusal, Sample, as_matrix, finite, refusing, with_attrs


def _by_head(array, heads):
    return array.repeat(heads // max(1, array.shape[2]), 2).transpose(0, 2, 1, 3)


def _kept(shape, p=0, is_test=False, seed=None, offset=0, kept=1):
    """What dropout multiplies each weight by."""
    if is_test or not p:
        return kept
    draws = np.reshape(philox.uniforms(math.prod(shape), seed, offset, philox.DROPOUT), shape)
    return np.where(draws >= p, 1 / (1 - WIDE(p)), 0)


class Heads:
    def __init__(self, dtype, query, key, value, mask=True, is_causal=False, scale=None, **dropout):
        (_, queries, heads, size), keys = query.shape, key.shape[1]
        self.q, self.k, self.v = (_by_head(array, heads) for array in (query, key, value))
        self.scale = 1 / np.sqrt(WIDE(size or 1)) if scale is None else scale
        added = np.where(mask, 0, -np.inf) if np.asarray(mask).dtype == bool else mask
        logits = self.scale * self.q @ self.k.mT + added
        if is_causal:
            logits = np.where(np.tri(queries, keys, keys - queries), logits, -np.inf)
        is_masked = logits == -np.inf
        powers = np.exp(logits - logits.max(-1, keepdims=True, initial=-np.inf))
        self.weights = np.where(is_masked, 0, powers / powers.sum(-1, keepdims=True))
        self.kept = _kept(logits.shape, **dropout)
        # exp turns a logit's error into a relative error of its weight, and of the row's sum.
        scores = abs(self.scale) * abs(self.q) @ abs(self.k).mT
        own = np.where(is_masked, 0, (size + 1) * scores + abs(logits))
        epsilons = own + (self.weights * own).sum(-1, keepdims=True) + 8
        self.errors = self.weights * epsilons * epsilon(dtype) + floor(dtype) * ~is_masked
        self.dtype = dtype

    def product(self, left, errors, right, like=None):
        """left·right in the op's layout, summed over the query heads that share one of `like`."""
        group = 1 if like is None else self.q.shape[1] // max(1, like.shape[2])
        errors = errors + abs(left) * (left.shape[-1] + 2) * epsilon(self.dtype)

        def gathered(array):
            batch, heads, length, size = array.shape
            split = array.reshape(batch, heads // max(1, group), group, length, size)
            return split.sum(2).transpose(0, 2, 1, 3)

        return Near(gathered(left @ right), gathered(errors @ abs(right)) + floor(self.dtype))


def attention(dtype, /, **given):
    heads = Heads(dtype, **given)
    return heads.product(heads.weights * heads.kept, heads.errors * heads.kept, heads.v)


def attention_grad(dtype, /, out_grad, **given):
    heads, upstream = Heads(dtype, **given), out_grad.transpose(0, 2, 1, 3)
    weights, errors = heads.weights, heads.errors

    def rows(array):
        return array.sum(-1, keepdims=True)

    pulls, sizes = (f(upstream) @ f(heads.v).mT * heads.kept for f in (np.asarray, np.abs))
    by_logit = weights * (pulls - rows(weights * pulls))
    errors = errors + weights * (heads.v.shape[-1] + 4) * epsilon(dtype)
    error = errors * (sizes + rows(weights * sizes)) + weights * rows(errors * sizes)
    by_score, score_error = by_logit * heads.scale, error * abs(heads.scale)
    dropped = (weights * heads.kept).mT, (heads.errors * heads.kept).mT
    gradients = {
        "query_grad": heads.product(by_score, score_error, heads.k),
        "key_grad": heads.product(by_score.mT, score_error.mT, heads.q, given["key"]),
        "value_grad": heads.product(*dropped, upstream, given["value"]),
    }
    if (mask := given.get("mask")) is not None and mask.dtype != bool:
        gradients["mask_grad"] = Near(sum_to(by_logit, mask.shape), sum_to(error, mask.shape))
    return gradients


def shapes(batch, queries, keys, heads=2, shared=2, size=4, value_size=3, **mask):
    return {
        "query": (batch, queries, heads, size),
        "key": (batch, keys, shared, size),
        "value": (batch, keys, shared, value_size),
        **mask,
    }


def _usual(shape):
    keys, queries = as_matrix(shape)
    return shapes(1, queries, keys, shared=1, mask=(queries, keys))


def _mask(draws):
    """A mask of three axes is bool. The others are floats, and hide some keys altogether."""
    return draws > -1 if draws.ndim == 3 else np.where(draws < -2, -np.inf, finite(draws))


CAUSAL = {"is_causal": True}
ATTENTION = Record(
    attention,
    shapes=_usual,
    samples=[
        with_attrs(scale=-0.7, **CAUSAL),
        Sample(shapes(2, 5, 5), CAUSAL),
        Sample(shapes(2, 2, 7, 6, 2, mask=(2, 1, 1, 7)), CAUSAL),
        Sample(shapes(2, 9, 2, 6, 3, mask=(6, 9, 2))),
        Sample(shapes(1, 3, 40, size=64, value_size=64, mask=()), {"scale": 0.02}),
        Sample(shapes(2, 3, 5, 4, 2), {"p": 0.3, "seed": 5, "offset": 2}),
        Sample(shapes(1, 3, 5), {"p": 1, "seed": 5}),
        Sample(shapes(1, 3, 5), {"p": 0.3, "is_test": True}),
        Sample(shapes(0, 3, 5)),
        Sample(shapes(1, 3, 5, 0, 0)),
        Sample(shapes(1, 3, 5, size=0)),
        Sample(shapes(1, 3, 5, value_size=0)),
    ],
    refusals=[
        Refusal("query", {"query": (5, 2, 4)}),
        *(
            Refusal("key", {"key": s})
            for s in ((1, 3, 3, 4), (1, 3, 0, 4), (1, 3, 1, 5), (2, 3, 1, 4))
        ),
        *(Refusal("value", {"value": shape}) for shape in ((1, 4, 1, 3), (1, 3, 2, 3), (3, 3))),
        *(Refusal("mask", {"mask": shape}) for shape in ((3, 5), (2, 1, 5, 3), (1, 1, 1, 1, 3))),
        *refusing("p", -0.1, 1.1),
        *refusing("scale", math.nan),
    ],
    values={"query": finite, "key": finite, "value": finite, "mask": _mask},
    least_rank=1,
    elementwise=False,
    optional=["mask"],
)
ATTENTION_GRAD = ATTENTION.gradient(attention_grad, ["query", "key", "value", "mask"])
