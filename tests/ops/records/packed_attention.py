"""The reference is `attention` over all the rows, with a mask that keeps the sequences apart."""

import itertools
import math

import numpy as np

from tests.ops import philox
from tests.ops.accuracy import WIDE, Near
from tests.ops.record import Record, Refusal, Sample, as_matrix, finite, refusing, with_attrs
from tests.ops.records.attention import attention, attention_grad


def _dense(
    query, key, value, offsets, key_offsets=None, bias=None,
    is_causal=False, window=None, max_length=None, scale=None, p=0, is_test=False, seed=0, offset=0,
):  # fmt: skip
    """The arguments of `attention`, and the place in the bias of each pair."""
    tokens, heads, _ = query.shape
    bias = np.zeros((heads, 1), WIDE) if bias is None else bias
    mask, reach = np.full((heads, tokens, len(key)), -np.inf, WIDE), bias.shape[1] // 2
    slots, kept = np.zeros(mask.shape[1:], int), np.ones(mask.shape, WIDE)
    key_spans = itertools.pairwise(offsets if key_offsets is None else key_offsets)
    for (first, end), (low, high) in zip(itertools.pairwise(offsets), key_spans, strict=True):
        for row in range(first, end):
            distance = np.arange(low - high, 0) - (row - end)
            slots[row, low:high] = distance.clip(-reach, reach) + reach
            is_hidden = (abs(distance) >= (window or math.inf)) | (is_causal & (distance > 0))
            mask[:, row, low:high] = np.where(is_hidden, -np.inf, bias[:, slots[row, low:high]])
            for head in range(heads if p and not is_test else 0):
                start = (row * heads + head) << 32
                draws = philox.uniforms(int(high - low), seed, offset, philox.DROPOUT, start)
                kept[head, row, low:high] = np.where(np.array(draws) >= p, 1 / (1 - WIDE(p)), 0)
    given = {"query": query[None], "key": key[None], "value": value[None]}
    return given | {"mask": mask, "scale": scale, "kept": kept}, slots


def _only(near):
    return Near(near.value[0], near.error[0])


def packed_attention(dtype, /, **given):
    return _only(attention(dtype, **_dense(**given)[0]))


def packed_attention_grad(dtype, /, out_grad, **given):
    dense, slots = _dense(**given)
    gradients = attention_grad(dtype, out_grad[None], **dense)
    by_pair = gradients.pop("mask_grad")
    gradients = {name: _only(near) for name, near in gradients.items()}
    if "bias" in given:
        sums = np.zeros((2, *given["bias"].shape), WIDE)
        np.add.at(sums, (..., slots), np.stack([by_pair.value, by_pair.error]))
        gradients["bias_grad"] = Near(*sums)
    return gradients


class WithOffsets(Record):
    def inputs(self, dtype, shapes=None, *, special=False):
        """The offsets cut the rows unevenly, and leave the last of many to no sequence."""
        arrays = super().inputs(dtype, shapes, special=special)
        for name, rows in (("offsets", "query"), ("key_offsets", "key")):
            if name in arrays:
                count, like = len(arrays[rows]), arrays[name]
                cuts = np.linspace(0, 1, like.size) ** (1.5 if rows == "query" else 1.2)
                arrays[name] = (cuts * (count - (count > 4))).astype(int).reshape(like.shape)
        return arrays


def shapes(tokens, sequences, keys=None, heads=2, shared=2, size=4, value_size=3, **bias):
    return {
        "query": (tokens, heads, size),
        "key": (tokens if keys is None else keys, shared, size),
        "value": (tokens if keys is None else keys, shared, value_size),
        "offsets": (sequences + 1,),
        **({} if keys is None else {"key_offsets": (sequences + 1,)}),
        **bias,
    }


def _usual(shape):
    keys, tokens = as_matrix(shape)
    return shapes(tokens, 2, keys, shared=1, bias=(2, 5))


PACKED_ATTENTION = WithOffsets(
    packed_attention,
    shapes=_usual,
    samples=[
        with_attrs(scale=-0.7, is_causal=True),
        Sample(shapes(20, 5), {"is_causal": True, "window": 3, "max_length": 6}),
        Sample(shapes(20, 2, bias=(2, 1)), {"window": 2}),
        Sample(shapes(4, 3, 40, 6, 2, size=64, value_size=64), {"scale": 0.02}),
        Sample(shapes(9, 2, 12, 4, 2), {"p": 0.3, "seed": 5, "offset": 2}),
        Sample(shapes(5, 2), {"p": 1, "seed": 5}),
        Sample(shapes(5, 2), {"p": 0.3, "is_test": True}),
        Sample(shapes(5, 0)),
        Sample(shapes(5, 2, heads=0, shared=0)),
    ],
    refusals=[
        *(Refusal("query", {"query": s}) for s in ((1, 5, 2, 4), (5, 2, 0), (5, 2, 257))),
        *(Refusal("key", {"key": shape}) for shape in ((3, 3, 4), (3, 0, 4), (3, 1, 5))),
        Refusal("key", {"key_offsets": None}),
        *(Refusal("value", {"value": shape}) for shape in ((4, 1, 3), (3, 2, 3), (3, 3))),
        *(Refusal("offsets", {"offsets": shape}) for shape in ((), (0,), (3, 1))),
        Refusal("key_offsets", {"key_offsets": (4,)}),
        *(Refusal("bias", {"bias": shape}) for shape in ((), (2,), (2, 4), (1, 5), (2, 5, 1))),
        *(Refusal("pages", {"pages": s}, {"page_size": 1}) for s in ((2,), (3, 3))),
        *(Refusal("page_size", {"pages": (2, 3)}, attrs) for attrs in ({}, {"page_size": 2})),
        *refusing("page_size", 1, 0),
        *refusing("window", 0, 1.5, True),
        *refusing("max_length", 0, 2**63),
    ],
    values=dict.fromkeys(["query", "key", "value", "bias"], finite)
    | {"pages": lambda draws: np.zeros(draws.shape, int)},
    least_rank=1,
    elementwise=False,
    optional=["key_offsets", "bias"],
)
PACKED_ATTENTION_GRAD = PACKED_ATTENTION.gradient(
    packed_attention_grad, ["query", "key", "value", "bias"]
)
