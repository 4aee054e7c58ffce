import math

import numpy as np

from tests.ops import philox
from tests.ops.accuracy import WIDE, Near, terms
from tests.ops.record import Record, Refusal, Sample, with_attrs

UP, DOWN = "upscale_in_train", "downscale_in_infer"


def _scaled(values, p, is_test, mode):
    if is_test:
        return values if mode == UP else values * (1 - WIDE(p))
    if mode != UP:
        return values
    return 0 * values if p == 1 else values / (1 - WIDE(p))


def dropout(dtype, /, x, *, seed, p=0.5, is_test=False, mode=UP, offset=0, axis=None):
    shape = x.shape
    if axis is not None:
        full = np.atleast_1d(axis) % x.ndim
        shape = tuple(size if number in full else 1 for number, size in enumerate(shape))
    u = np.reshape(philox.uniforms(math.prod(shape), seed, offset, philox.DROPOUT), shape)
    kept = (u >= p) | is_test
    out = terms(dtype, np.where(kept, _scaled(x, p, is_test, mode), 0))
    return Near(out.value, out.error * kept), Near(kept, dtype="uint8")


def dropout_grad(dtype, /, out_grad, mask=None, *, p=0.5, is_test=False, mode=UP, **_):
    return terms(dtype, _scaled(out_grad if is_test else out_grad * (mask != 0), p, is_test, mode))


SAMPLES = [
    *(with_attrs(p=p) for p in (0, 0.1, 0.999, 1)),
    with_attrs(p=0.3, is_test=True),
    with_attrs(p=0.3, mode=DOWN, offset=9),
    with_attrs(p=0.3, mode=DOWN, is_test=True),
    with_attrs(p=1, mode="downgrade_in_infer", is_test=True),
]
REFUSALS = [
    *(Refusal("p", {}, {"p": p}) for p in (-0.01, 1.01, float("nan"), True, "half")),
    *(Refusal("seed", {}, {"seed": seed}) for seed in (-1, 2**64, 1.5)),
    *(Refusal("offset", {}, {"offset": offset}) for offset in (-1, 2**32)),
    *(Refusal("axis", {}, {"axis": axis}) for axis in (2, -3, [0, -2], 0.5)),
    Refusal("mode", {}, {"mode": "upscale"}),
]
DROPOUT = Record(
    dropout,
    ["out", "mask"],
    attrs={"seed": 5},
    samples=[
        *SAMPLES,
        *(Sample({"x": (6, 7, 5)}, {"axis": axis}) for axis in (0, 1, -1, [0, 2], [2, 1, 0])),
        Sample({"x": (6, 7)}, {"axis": 1, "is_test": True}),
        Sample({"x": (0, 7)}, {"axis": 1}),
    ],
    refusals=REFUSALS,
)
DROPOUT_GRAD = Record(
    dropout_grad,
    ["x_grad"],
    shapes=lambda shape: {"mask": shape, "out_grad": shape},
    values={"mask": lambda draws: (draws > 0) * np.uint8(7)},
    samples=[
        *SAMPLES,
        Sample({"mask": (1, 7, 1), "out_grad": (6, 7, 5)}, {"axis": 1, "seed": 3}),
        Sample({"out_grad": (4,)}, {"is_test": True}),
    ],
    refusals=[*REFUSALS, *(Refusal("mask", {"mask": shape}) for shape in (None, (5,), (3, 2)))],
)
