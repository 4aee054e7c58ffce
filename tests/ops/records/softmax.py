from dataclasses import replace

import numpy as np

from tests.ops.accuracy import WIDE, Near, chained, computed_in, floor, summed, within
from tests.ops.record import Record, Refusal, Sample


def shifted(x, axis):
    return x - x.max(axis, keepdims=True, initial=-np.inf)


def softmax(dtype, /, x, *, axis=-1):
    gaps = shifted(x, axis)
    total = summed(np.exp(gaps), (axis,), keepdims=True)
    true = np.exp(gaps) / total.value
    own_error = np.finfo(WIDE).eps * np.minimum(abs(gaps), 1e3)
    error = within(dtype, true, true, 6).error + true * (total.error / total.value + own_error)
    return Near(true, error + computed_in(dtype).smallest_normal)


def softmax_grad(dtype, /, out, out_grad, *, axis=-1):
    overlap = summed(chained(out_grad, out), (axis,), keepdims=True)
    size = abs(out) * np.maximum(
        abs(out_grad), abs(chained(out_grad, out)).sum(axis, keepdims=True)
    )
    true = within(dtype, chained(out_grad - overlap.value, out), size, 3)
    return Near(true.value, true.error + abs(out) * overlap.error)


def log_softmax(dtype, /, x, *, axis=-1):
    gaps = shifted(x, axis)
    is_first_peak = (gaps == 0) & ((gaps == 0).cumsum(axis) == 1)
    true = gaps - np.log1p(np.where(is_first_peak, 0, np.exp(gaps)).sum(axis, keepdims=True))
    of_sum = abs(true) * x.shape[axis] * 2.0**-53
    return Near(true, within(dtype, true, abs(true), 6).error + of_sum + floor(dtype))


def log_softmax_grad(dtype, /, x, out_grad, *, axis=-1):
    shares, total = softmax(dtype, x, axis=axis), summed(out_grad, (axis,), keepdims=True)
    spread = shares.value * total.value
    true = within(dtype, out_grad - spread, np.maximum(abs(out_grad), abs(spread)), 2)
    return Near(true.value, true.error + shares.error * abs(total.value) + total.error)


def _samples(*names):
    return [Sample(dict.fromkeys(names, (4, 6, 3)), {"axis": axis}) for axis in (0, -2)]


REFUSALS = [Refusal("axis", {}, {"axis": axis}) for axis in (2, -3, [0], None)]
SOFTMAX = Record(
    softmax,
    samples=_samples("x"),
    refusals=[*REFUSALS, Refusal("axis", {"x": ()})],
    least_rank=1,
    elementwise=False,
)
LOG_SOFTMAX = replace(SOFTMAX, reference=log_softmax)
LOG_SOFTMAX_GRAD = LOG_SOFTMAX.gradient(log_softmax_grad)
SOFTMAX_GRAD = Record(
    softmax_grad,
    ["x_grad"],
    samples=_samples("out", "out_grad"),
    refusals=[*REFUSALS, Refusal("out_grad", {"out_grad": (5,)})],
    values={"out": lambda draws: abs(np.tanh(draws))},
    least_rank=1,
    elementwise=False,
)
