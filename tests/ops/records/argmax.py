import numpy as np

from tests.ops.accuracy import Near
from tests.ops.record import Record, Refusal, Sample


def _first_maximum(row):
    return max(range(len(row)), key=lambda i: (row[i] != row[i], row[i] == row[i] and row[i], -i))


def argmax(dtype, /, x, *, axis=-1):
    rows = np.moveaxis(x, axis, -1)
    found = [_first_maximum(rows[index].tolist()) for index in np.ndindex(rows.shape[:-1])]
    return Near(np.reshape(found, rows.shape[:-1]), dtype="int64")


ARGMAX = Record(
    argmax,
    shapes=lambda shape: {"x": (*shape, 2) if shape[-1] == 0 else shape},
    samples=[Sample({"x": (4, 9, 3)}, {"axis": axis}) for axis in (0, -2)],
    refusals=[
        Refusal("axis", {}, {"axis": 2}),
        Refusal("axis", {"x": ()}),
        Refusal("x", {"x": (3, 0)}),
    ],
    values={"x": np.rint},  # so that there are ties
    least_rank=1,
    elementwise=False,
)
