from tests.ops.accuracy import NUMBERS, chained, terms
from tests.ops.record import Record
from tests.ops.records.add import GRAD_REFUSALS, GRAD_SAMPLES, REFUSALS, SAMPLES, unbroadcast


def multiply(dtype, /, x, y):
    return terms(dtype, x * y)


def multiply_grad(dtype, /, x, y, out_grad):
    return [unbroadcast(terms(dtype, chained(out_grad, b)), a) for a, b in ((x, y), (y, x))]


MULTIPLY = Record(multiply, samples=SAMPLES, refusals=REFUSALS, dtypes=NUMBERS)
MULTIPLY_GRAD = Record(multiply_grad, ["x_grad", "y_grad"], {}, GRAD_SAMPLES, GRAD_REFUSALS)
