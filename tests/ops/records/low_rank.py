from tests.ops.accuracy import Near, within
from tests.ops.record import Record, Refusal, Sample, refusing, with_attrs


def add_low_rank(dtype, /, weight, a, b, *, scale=1.0):
    sizes = abs(weight) + abs(scale * a) @ abs(b)
    return within(dtype, weight + scale * a @ b, sizes, len(b) + 2)


def add_low_rank_grad(dtype, /, weight, a, b, out_grad, *, scale=1.0):
    def product(left, right):
        sizes = abs(scale) * (abs(left) @ abs(right))
        return within(dtype, scale * (left @ right), sizes, len(right) + 1)

    return Near(out_grad), product(out_grad, b.T), product(a.T, out_grad)


def _shapes(rows, rank, columns):
    return {"weight": (rows, columns), "a": (rows, rank), "b": (rank, columns)}


ADD_LOW_RANK = Record(
    add_low_rank,
    shapes=lambda shape: _shapes(shape[0], 2, shape[-1]),
    samples=[with_attrs(scale=-0.5), Sample(_shapes(70, 1, 33)), Sample(_shapes(3, 0, 2))],
    refusals=[
        Refusal("weight", {"weight": (3,)}),
        *(Refusal("a", {"a": shape}) for shape in ((3,), (4, 2))),
        *(Refusal("b", {"b": shape}) for shape in ((2,), (3, 5), (2, 4))),
        *refusing("scale", "large"),
    ],
    least_rank=2,
    elementwise=False,
)
ADD_LOW_RANK_GRAD = ADD_LOW_RANK.gradient(add_low_rank_grad, ("weight", "a", "b"))
