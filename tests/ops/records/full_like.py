import numpy as np

from tests.ops.accuracy import EVERY_DTYPE, Near
from tests.ops.record import Record, refusing, with_attrs


def full_like(_, /, x, *, fill_value):
    return Near(np.full_like(x, fill_value))


def full_like_grad(_, /, x, out_grad, *, fill_value):
    return Near(np.zeros_like(x))


FULL_LIKE = Record(
    full_like,
    attrs={"fill_value": 1},
    samples=[with_attrs(fill_value=0.0)],
    refusals=refusing("fill_value", "one", True, [1]),
    dtypes=EVERY_DTYPE,
)
FULL_LIKE_GRAD = FULL_LIKE.gradient(full_like_grad)
