"""The ops that move values. Each is stated once, in NumPy, and its gradient follows from where
that sends each element."""

import numpy as np

from tests.ops.accuracy import EVERY_DTYPE, WIDE, Near, within
from tests.ops.record import Record, Refusal, Sample, as_matrix, indices, refusing


def sent_back(dtype, move, sources, out_grad):
    """`move(**sources)` is given each element's number in place of its value."""
    numbered, total = {}, 0
    for name, source in sources.items():
        numbered[name] = np.arange(total, total + source.size).reshape(source.shape)
        total += source.size
    origins = np.ravel(move(**numbered))
    sums, sizes = np.zeros((2, total), WIDE)
    np.add.at(sums, origins, out_grad.ravel())
    np.add.at(sizes, origins, abs(out_grad).ravel())
    additions = np.maximum(np.bincount(origins, minlength=total) - 1, 0)
    errors = within(dtype, sums, sizes * additions, 0.5).error * (additions > 0)
    return {f"{name}_grad": Near(sums[own], errors[own]) for name, own in numbered.items()}


def _records(move, data=("x",), **fields):
    def forward(_, /, **given):
        return Near(move(**given))

    def backward(dtype, /, out_grad, **given):
        sources = {n: given.pop(n) for n in list(given) if getattr(given[n], "dtype", 0) == WIDE}
        return sent_back(dtype, lambda **moved: move(**moved, **given), sources, out_grad)

    fields = {"shapes": lambda shape: {"x": shape}, "elementwise": False, **fields}
    record = Record(forward, dtypes=EVERY_DTYPE, **fields)
    return record, record.gradient(backward, data)


def _reshape(x, shape):
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)])


def _slice(x, axes, starts, ends, strides=None):
    region = [slice(None)] * x.ndim
    for axis, *bounds in zip(axes, starts, ends, strides or [1] * len(axes), strict=True):
        region[axis] = slice(*bounds)
    return x[tuple(region)]


def _expand(x, shape):
    sizes = [x.shape[n - len(shape)] if size == -1 else size for n, size in enumerate(shape)]
    return np.broadcast_to(x, sizes)


def _of_x(shape, /, **attrs):
    return Sample({"x": shape}, attrs)


def _sliced(*axes):
    """Each axis as (axis, start, end, stride)."""
    names = ("axes", "starts", "ends", "strides")
    return _of_x((4, 7, 5), **{name: [axis[n] for axis in axes] for n, name in enumerate(names)})


RESHAPE, RESHAPE_GRAD = _records(
    _reshape,
    attrs={"shape": [-1]},
    samples=[
        *(_of_x((4, 3, 2), shape=s) for s in ([2, 12], [0, -1], [1, 0, -1, 2], [24, 1])),
        _of_x((1, 1), shape=[]),
        _of_x((2, 0), shape=[5, 0]),
    ],
    refusals=[
        *refusing("shape", [4, 4], [-1, -1], [2, -1], [-3, -5], [0, 0, 0], [1.5], [15] + [1] * 16),
        Refusal("shape", {"x": (0, 5)}, {"shape": [0, -1]}),
    ],
)
TRANSPOSE, TRANSPOSE_GRAD = _records(
    lambda x, perm=None: x.transpose(perm),
    shapes=lambda shape: {"x": as_matrix(shape)},
    samples=[
        *(_of_x((4, 3, 2), perm=perm) for perm in (None, [0, 1, 2], [2, 0, 1], [-2, 0, -1])),
        _of_x((2, 33, 3, 40), perm=[0, 2, 3, 1]),
        _of_x((), perm=[]),
    ],
    refusals=refusing("perm", [0], [0, 0], [0, 2], [0, 1, 2], [1, -1]),
    least_rank=1,
)
SLICE, SLICE_GRAD = _records(
    _slice,
    attrs={"axes": [0], "starts": [1], "ends": [2**63 - 1]},
    samples=[
        _sliced((1, 1, 6, 2), (-1, -4, 99, 1)),
        _sliced((2, -1, -(2**63), -1), (0, 9, 0, -2)),
        _sliced((1, 5, 2, 1)),
        _sliced((1, -99, -99, -1)),
        _sliced((1, 2, 7, 2**63 - 1), (2, 3, -9, -(2**63))),
        _sliced(),
    ],
    refusals=[
        *refusing("axes", [2], [0, -2]),
        *refusing("starts", [], [0.5]),
        *refusing("ends", [1, 2]),
        *refusing("strides", [0], [1, 1]),
    ],
    least_rank=1,
)
SELECT, SELECT_GRAD = _records(
    lambda x, index, axis=0: np.take(x, index, axis),
    shapes=lambda shape: {"x": (2, *shape)},
    attrs={"index": 1},
    samples=[_of_x((4, 7, 5), axis=-2, index=-7), _of_x((3,), index=2), _of_x((3, 1), index=0)],
    refusals=[
        *refusing("index", 2, -3, 0.5),
        *refusing("axis", 3, -4),
        Refusal("index", {"x": (0, 3)}, {"index": 0}),
    ],
)
UNSQUEEZE, UNSQUEEZE_GRAD = _records(
    lambda x, axis: np.expand_dims(x, axis),
    attrs={"axis": 0},
    samples=[_of_x((4, 3), axis=axis) for axis in (-3, -1, 1, 2)],
    refusals=[*refusing("axis", 3, -4), Refusal("out", {"x": (1,) * 16})],
)
EXPAND, EXPAND_GRAD = _records(
    _expand,
    shapes=lambda shape: {"x": (shape[0], 1, as_matrix(shape)[1])},
    attrs={"shape": [-1, 3, -1]},
    samples=[
        _of_x((3, 1), shape=[2, 3, 40]),
        _of_x((), shape=[2, 2]),
        _of_x((), shape=[]),
        _of_x((1, 3), shape=[0, -1]),
    ],
    refusals=refusing("shape", [3, 5], [3, 1, 1], [-1, 3, 1, 5], [3, -2, 5], [6, 1, 5]),
    least_rank=1,
)
CONCAT, CONCAT_GRAD = _records(
    lambda axis=0, **parts: np.concatenate(list(parts.values()), axis),
    ("x0", "x1"),
    shapes=lambda shape: {"x0": shape, "x1": (2, *shape[1:])},
    samples=[
        Sample({"x0": (2, 3, 4), "x1": (2, 0, 4), "x2": (2, 5, 4)}, {"axis": -2}),
        Sample({f"x{n}": (2, n % 3) for n in range(12)}, {"axis": 1}),
        Sample({"x0": (3,)}),
    ],
    refusals=[
        *refusing("axis", 2, -3),
        *(Refusal("x1", {"x1": shape}) for shape in ((2, 4), (5,), (2, 5, 1))),
        Refusal("x2", {"x3": (1, 5)}),
        Refusal("axis", {"x0": (), "x1": ()}),
    ],
    least_rank=1,
    optional=["x1"],
)
GATHER, GATHER_GRAD = _records(
    lambda x, index, axis=0: np.take(x, index, axis),
    shapes=lambda shape: {"x": (5, *shape[1:]), "index": shape[:1]},
    values={"index": indices(-5, 5)},
    samples=[
        Sample({"x": (2, 5, 3), "index": (4, 2)}, {"axis": 1}),
        Sample({"x": (3, 6), "index": (40,)}, {"axis": -1}),
        Sample({"x": (5,), "index": ()}),
        Sample({"x": (0, 3), "index": (0,)}),
    ],
    refusals=[*refusing("axis", 2, -3), Refusal("axis", {"x": ()})],
    least_rank=1,
)
TAKE_ALONG_AXIS, TAKE_ALONG_AXIS_GRAD = _records(
    lambda x, index, axis: np.take_along_axis(x, index, axis),
    shapes=lambda shape: {"x": (*shape[:-1], 5), "index": shape},
    attrs={"axis": -1},
    values={"index": indices(-5, 5, "int32")},
    samples=[
        Sample({"x": (2, 5, 3), "index": (2, 9, 3)}, {"axis": 1}),
        Sample({"x": (5, 1, 3), "index": (2, 4, 1)}, {"axis": 0}),
    ],
    refusals=[*refusing("axis", 2), *(Refusal("index", {"index": s}) for s in ((3,), (2, 5)))],
    least_rank=1,
)
EMBEDDING, EMBEDDING_GRAD = _records(
    lambda x, weight: weight[x],
    ("weight",),
    shapes=lambda shape: {"x": shape, "weight": (7, 3)},
    values={"x": indices(0, 7)},
    samples=[Sample({"x": (2, 3), "weight": (9, size)}) for size in (0, 1, 70)],
    refusals=[Refusal("weight", {"weight": shape}) for shape in ((7,), (7, 3, 1))],
)


def _write_rows(x, index, rows, axis=0):
    out = np.moveaxis(x.copy(), axis, 0)
    for place, row in zip(index, np.moveaxis(rows, axis, 0), strict=True):
        if place != -1:
            out[place] = row
    return np.moveaxis(out, 0, axis)


WRITE_ROWS, WRITE_ROWS_GRAD = _records(
    _write_rows,
    ("x", "rows"),
    shapes=lambda shape: {"x": (5, *shape[1:]), "index": shape[:1], "rows": shape},
    values={"index": indices(-1, 5)},
    samples=[
        Sample({"x": (2, 9, 300), "index": (4,), "rows": (2, 4, 300)}, {"axis": 1}),
        Sample({"x": (3, 6), "index": (40,), "rows": (3, 40)}, {"axis": -1}),
        Sample({"x": (0, 3), "index": (0,), "rows": (0, 3)}),
    ],
    refusals=[
        *refusing("axis", 2, -3),
        *(Refusal("index", {"index": shape}) for shape in ((), (3, 1))),
        *(Refusal("rows", {"rows": shape}) for shape in ((2, 5), (3, 1), (3,))),
    ],
    least_rank=1,
)
