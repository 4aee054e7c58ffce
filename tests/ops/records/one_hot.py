import numpy as np

from tests.ops.accuracy import FLOATS, Near
from tests.ops.record import Record, Refusal, with_attrs


def one_hot(_, /, x, *, num_classes, dtype="float32"):
    return Near(np.eye(num_classes)[x], dtype=dtype)


ONE_HOT = Record(
    one_hot,
    attrs={"num_classes": 3},
    samples=[with_attrs(dtype=dtype, num_classes=37) for dtype in FLOATS],
    refusals=[
        *(Refusal("num_classes", {}, {"num_classes": count}) for count in (0, -1, 2.5)),
        Refusal("dtype", {}, {"dtype": "int32"}),
        Refusal("x", {}, {"num_classes": 2}),
        Refusal("out", {"x": (1,) * 16}),
    ],
    values={"x": lambda draws: np.digitize(draws, [-1, 1])},
    dtypes=["float32"],  # it has no float input
)
