import math

from tests.ops.accuracy import WIDE, Near, terms
from tests.ops.record import Record
from tests.ops.records import sum as sums


def _count(x, axis):
    return WIDE(math.prod(x.shape[number] for number in sums.axes_of(x, axis)))


def mean(dtype, /, x, *, axis=None, keepdim=False):
    total, count = sums.sum_op(dtype, x, axis=axis, keepdim=keepdim), _count(x, axis)
    return Near(total.value / count, total.error / count)


def mean_grad(dtype, /, x, out_grad, *, axis=None, keepdim=False):
    repeated = sums.sum_grad(dtype, x, out_grad, axis=axis, keepdim=keepdim).value
    return terms(dtype, repeated / _count(x, axis))


MEAN = Record(mean, samples=sums.SAMPLES, refusals=sums.REFUSALS, elementwise=False)
MEAN_GRAD = Record(
    mean_grad, ["x_grad"], {}, sums.GRAD_SAMPLES, sums.GRAD_REFUSALS, sums.grad_shapes
)
