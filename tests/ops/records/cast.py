from tests.ops.accuracy import FLOATS, Near
from tests.ops.record import Record, Refusal, with_attrs


def cast(_, /, x, *, dtype):
    return Near(x, dtype=dtype)


def cast_grad(_, /, x, out_grad, *, dtype=None):
    return Near(out_grad)


CAST = Record(
    cast,
    attrs={"dtype": "bfloat16"},
    samples=[with_attrs(dtype=dtype) for dtype in FLOATS],
    refusals=[Refusal("dtype", {}, {"dtype": dtype}) for dtype in ("int32", "float8", None)],
)
CAST_GRAD = Record(
    cast_grad,
    ["x_grad"],
    samples=[with_attrs(dtype="float32")],
    refusals=[Refusal("out_grad", {"out_grad": (5, 3)})],
    values={"out_grad": lambda draws: draws.astype("float32")},
)
