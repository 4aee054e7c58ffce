from tests.ops.accuracy import terms
from tests.ops.record import Record, Refusal, with_attrs


def scale_op(dtype, /, x, *, scale=1, bias=0):
    return terms(dtype, scale * x, bias)


def scale_grad(dtype, /, out_grad, *, scale=1, bias=0):
    return terms(dtype, scale * out_grad)


SAMPLES = [with_attrs(scale=-1.7, bias=0.3), with_attrs(scale=0, bias=2), with_attrs(scale=3e4)]
REFUSALS = [Refusal("scale", {}, {"scale": float("inf")}), Refusal("bias", {}, {"bias": [1]})]
SCALE = Record(scale_op, samples=SAMPLES, refusals=REFUSALS)
SCALE_GRAD = Record(scale_grad, ["x_grad"], samples=SAMPLES, refusals=REFUSALS)
