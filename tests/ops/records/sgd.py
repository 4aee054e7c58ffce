from tests.ops.accuracy import terms
from tests.ops.record import Record, Refusal, with_attrs


def sgd(dtype, /, param, grad, *, learning_rate):
    return terms(dtype, param, -learning_rate * grad)


SGD = Record(
    sgd,
    ["param_out"],
    attrs={"learning_rate": 0.1},
    samples=[with_attrs(learning_rate=rate) for rate in (0, 1e-6, 3)],
    refusals=[
        Refusal("grad", {"grad": (5,)}),
        Refusal("learning_rate", {}, {"learning_rate": float("nan")}),
    ],
)
