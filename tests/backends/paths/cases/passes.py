"""Maps and reductions, alone and in the runs that are tiled, blocked or fused."""

import numpy as np

from opserve_kernels.dtypes import EVERY_DTYPE, FLOATS, HALVES, NUMBERS
from opserve_kernels.ir.attend import attend as record_attend
from opserve_kernels.ir.attending import Attention, Sequences
from opserve_kernels.ir.formula.expr import identity, select
from opserve_kernels.ir.spare_rows import without_spare_rows
from tests.backends.paths.cases.common import (
    LONG,
    SHORT,
    TINY,
    added,
    any_shape,
    any_span,
    broadcasts_to,
    excess,
    mapped,
    weight,
)
from tests.backends.paths.twins import Twin


def _wrapped(x):
    return x - (x / 8).floor() * 8 - 3


def _ramp(x, peak):
    return select(x - peak > -3, x - peak + 3, 0)


def _ramp_values(x, peak):
    return np.maximum(x - peak + 3, 0)


def elementwise(case):
    x = case.operand(case.dtype(EVERY_DTYPE), any_shape(case))
    if x.dtype not in NUMBERS or case.random.random() < 0.3:
        x = case.convert(x, x.dtype if case.random.random() < 0.7 else case.dtype(NUMBERS))
    else:
        x = mapped(case, x)
    case.want(x)


def _axes(case, rank):
    if case.random.random() < 0.5:
        return range(case.random.randint(0, rank), rank)
    return [axis for axis in range(rank) if case.random.random() < 0.5]


def reduction(case):
    x = case.operand(case.dtype(NUMBERS), any_shape(case, 150_000))
    if case.random.random() < 0.2:
        case.want(x := mapped(case, x))
    reducer = case.random.choice(["sum", "max", "min"])
    case.want(case.reduce(reducer, x, _axes(case, len(x.shape))))


def _peaked(case, x):
    return case.map(_ramp, _ramp_values, x, case.reduce("max", x, [len(x.shape) - 1]))


def _regrouped(case, x):
    """The same elements, in rows of another width."""
    size = x.values.size
    width = case.random.choice([n for n in range(1, min(size, 600) + 1) if size % n == 0])
    count = case.random.choice([n for n in (1, 2, 3, 4) if size // width % n == 0])
    return case.reshape(x, (count, size // width // count, width))


def _step_along_rows(case, x, earlier):
    """A step such as softmax and the norms have. Some keep to their rows, and some just fail to."""
    random, last = case.random, len(x.shape) - 1
    keeping, leaving = ["peak", "map", "join", "narrow", "within"], ["across", "turn", "regroup"]
    choice = random.choice([*keeping, "peak", "column", *leaving])
    if choice == "regroup":
        return case.reshape(_peaked(case, _regrouped(case, x)), x.shape)
    if choice == "narrow":
        narrow = case.convert(_peaked(case, x), case.dtype(["uint8", "int8", "bfloat16", "int32"]))
        return case.map(added, np.add, _peaked(case, x), narrow)
    if choice == "peak":
        peak = case.reduce("max", x, [last])
        if random.random() < 0.5:
            peak = case.map(added, np.add, peak, broadcasts_to(case, peak.dtype, peak.shape))
        return case.map(_ramp, _ramp_values, x, peak)
    if choice == "join" and (alike := [other for other in earlier if other.shape == x.shape]):
        return case.map(excess, lambda a, b: np.maximum(a - b, 0), x, random.choice(alike))
    if choice == "column":
        case.want(case.reduce("sum", x, range(random.choice([0, last - 1]), last)))
        return x
    if choice == "within":
        x = case.slice(x, (*map(range, x.shape[:-1]), any_span(case, x.shape[-1])))
    elif choice == "across":
        x = case.slice(x, tuple(range(size)[:: random.choice([1, -1])] for size in x.shape))
    elif choice == "turn" and x.shape[-1] == x.shape[-2]:
        x = case.transpose(x)
    return case.convert(x, x.dtype) if choice != "map" else mapped(case, x)


def _steps_along_rows(case, x, most):
    earlier, x = [x], _peaked(case, x)
    for _ in range(case.random.randint(0, most)):
        earlier.append(x)
        x = _step_along_rows(case, x, earlier)
    for twin in earlier:
        if case.random.random() < 0.15:
            case.want(twin)
    return x


def rows(case):
    sizes = [*SHORT, *LONG]
    shape = case.sizes(TINY, sizes, [*sizes, 4096, 4097], most=40_000)
    x = case.operand(case.dtype([*FLOATS, "float32"]), shape)
    case.want(_steps_along_rows(case, x, 4))


def spare_rows(case):
    """The last rows are zeroed in the end, but some steps on the way may need them."""
    random, (room, width) = (
        case.random,
        case.sizes([*SHORT, *LONG, 800], [*SHORT, 257], most=20_000),
    )
    x, used = case.operand("float32", (room, width)), random.randint(-1, room + 1)
    offsets = case.operand("int64", (2,), values=np.array([0, used]))
    is_live = np.arange(room)[:, np.newaxis] < used
    for _ in range(random.randint(1, 4)):
        if random.random() < 0.15 and x.shape[1] <= 256:  # each query sees only its own key
            heads, builder = case.reshape(x, (1, room, 1, x.shape[1])).tensor, case.builder
            sequences, scale = Sequences(*[offsets.tensor] * 2, room), builder.number(1, "float32")
            mixed = record_attend(builder, Attention(*[heads] * 3, sequences, scale, 0, 0))
            x = Twin(builder.reshape(mixed, x.shape), x.values * is_live)
        elif random.random() < 0.4:
            w = weight(case, "float32", (x.shape[1], case.sizes([1, 16, 65, 300], most=300)[0]))
            precision = random.choice(["float32", "bfloat16"])
            x = case.map(_wrapped, lambda a: a % 8 - 3, x)
            x = Twin(case.builder.matmul(x.tensor, w.tensor, None, precision), x.values @ w.values)
        else:
            x = case.convert(_step_along_rows(case, x, [x]), "float32")
        if random.random() < 0.1:
            case.want(x)
    case.want(Twin(without_spare_rows(case.builder, x.tensor, offsets.tensor), x.values * is_live))


def attention(case):
    """Its products, and those of its gradient, round a softmax that is exact."""
    random, dtype = case.random, case.dtype(["float32", "float32", "float64"])
    lengths = [6, 7, 8, 13, 24, 32, 33, 64, 65, 133, 256, 257, 300, 530]
    *batch, queries, keys = case.sizes([1, 2], [1, 2, 3], lengths, [*lengths, 4100], most=60_000)
    size, other = case.sizes(SHORT, [*SHORT, 257], most=4000)

    def matrices(*sides, dtype=dtype):
        return case.operand(dtype, (*batch, *sides), between=(-2, 2))

    def right(*sides):
        is_narrow = dtype == "float32" and random.random() < 0.3
        return matrices(*sides, dtype=case.dtype(HALVES) if is_narrow else dtype)

    def scores():
        return case.matmul(matrices(queries, size), right(size, keys))

    weights = _steps_along_rows(case, scores(), 2)
    while weights.shape[-1] == keys and random.random() < 0.3:
        weights = _peaked(case, case.map(added, np.add, weights, scores()))
    if keys % 2 == 0 and batch[0] == 2 and weights.shape[-1] == keys and random.random() < 0.3:
        # Half of each row, regrouped into half as many matrices that have the shape of the scores.
        half = case.slice(weights, (*map(range, weights.shape[:-1]), range(keys // 2)))
        batch[0] = 1
        weights = case.reshape(case.convert(half, dtype), (*batch, queries, keys))
    products = [
        lambda: (weights, right(weights.shape[-1], other)),
        lambda: (case.transpose(weights), right(queries, other)),
        lambda: (matrices(other, queries), weights),
    ]
    for factors in random.sample(products, random.choice([1, 1, 2, 3])):
        order = random.choice([None, None, [0, 2, 1, 3], [0, 1, 3, 2]])
        case.want(case.matmul(*factors(), order), order)


def update(case):
    """Results that take their inputs' memory, though they may read those through any view."""
    random, dtype = case.random, case.dtype(FLOATS)
    side, columns = case.sizes([*SHORT, 129], [1, 1, 2, 32, 33], most=40_000)
    shape = (side, side, columns)
    olds = [case.operand(dtype, shape, views=["plain"]) for _ in range(2)]
    for name, old in zip(list(case.inputs), olds, strict=True):
        other = random.choice([*olds, case.operand(dtype, shape)])
        other = random.choice(
            [
                other,
                other,
                case.transpose(other, [1, 0, 2]),
                case.slice(other, tuple(range(size)[::-1] for size in shape)),
                case.slice(other, (range(1), range(side), range(columns))),
                case.reduce("max", other, [2]),
            ]
        )
        case.replaces.append((case.want(case.map(added, np.add, old, other)), name))
    if random.random() < 0.5:
        case.want(case.map(identity, identity, olds[0]))


def _any_step(case, x, earlier):
    random, rank = case.random, len(x.shape)
    alike = random.choice([other for other in earlier if other.values.size == x.values.size])
    match random.randrange(9):
        case 0:
            return case.transpose(x, random.sample(range(rank), rank))
        case 1:
            return case.slice(x, tuple(any_span(case, size) for size in x.shape))
        case 2:
            return _regrouped(case, x)
        case 3:
            total = case.reduce(random.choice(["sum", "max"]), x, _axes(case, rank))
            x = case.map(added, np.add, x, total) if random.random() < 0.7 else total
        case 4 if max(x.shape[-2:]) < 200:
            alike = case.reshape(alike, x.shape)
            x = case.matmul(*random.sample([x, case.transpose(alike)], 2))
        case 5:
            x = case.matmul(
                x, case.operand(x.dtype, (*x.shape[:-2], x.shape[-1], random.choice(SHORT)))
            )
        case 6:
            return mapped(case, x)
        case 7:
            return _peaked(case, x)
        case _:
            return case.map(
                excess, lambda a, b: np.maximum(a - b, 0), x, case.reshape(alike, x.shape)
            )
    return case.map(_wrapped, lambda values: values % 8 - 3, x, dtype="float32")


def mixture(case):
    """Any steps on any views of each other's results, which try fusing and the arena's layout."""
    values = [case.operand("float32", case.sizes(TINY, SHORT, [*SHORT, 128, 257]))]
    for _ in range(case.random.randint(2, 12)):
        x = case.random.choice([*values[-1:] * 12, *values])
        if (x := _any_step(case, x, values)).values.size < 100_000:
            values.append(x)
    for twin in values:
        if twin is values[-1] or case.random.random() < 0.2:
            case.want(twin)
