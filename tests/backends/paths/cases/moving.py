"""Steps that pick, place or check elements."""

import numpy as np

from opserve_kernels.dtypes import EVERY_DTYPE, FLOATS, INDICES
from tests.backends.paths.cases.common import ANY, LONG, SHORT, TINY, any_batch, any_shape, any_span
from tests.backends.paths.twins import Twin


def _index(case, shape, count):
    """Some count from the end, and some are out of range, where the nearest place is taken."""
    own = tuple(n if axis == 1 or case.random.random() < 0.5 else 1 for axis, n in enumerate(shape))
    index = case.operand(case.dtype(INDICES), own, between=(-count - 1, count))
    places = np.where(index.values < 0, index.values + count, index.values).clip(0, count - 1)
    outer, _, inner = np.ix_(*map(range, shape))
    return index.tensor, (outer, places.astype(int), inner)


def gather(case):
    outer, count, picked, inner = case.sizes(TINY, SHORT, ANY, [*TINY, *ANY], most=200_000)
    table = case.operand(case.dtype(EVERY_DTYPE), (outer, count, inner))
    index, places = _index(case, (outer, picked, inner), count)
    case.want(Twin(case.builder.gather(table.tensor, index), table.values[places]))


def scatter(case):
    outer, count, picked, inner = case.sizes(TINY, SHORT, ANY, [*TINY, *ANY], most=200_000)
    updates = case.operand(case.dtype(FLOATS), (outer, picked, inner))
    index, places = _index(case, updates.shape, count)
    np.add.at(sums := np.zeros((outer, count, inner)), places, updates.values)
    case.want(Twin(case.builder.scatter(updates.tensor, index, count), sums))


def write_rows(case):
    """Its index is sometimes outside the table. The table may be kept, and be read afterwards."""
    random = case.random
    outer, count, written, inner = case.sizes(TINY, SHORT, ANY, [*TINY, *ANY], most=200_000)
    dtype, is_kept = case.dtype(EVERY_DTYPE), random.random() < 0.5
    table = case.operand(dtype, (outer, count, inner), views=["plain"] * is_kept)
    rows = case.operand(dtype, (outer, written, inner))
    if written <= count and random.random() < 0.2:
        rows = case.slice(table, (range(outer), range(written)[::-1], range(inner)))
    index = case.operand(case.dtype(INDICES), (written,), between=(-2, count))
    values = table.values.copy()
    for number, place in enumerate(index.values.astype(int)):
        if 0 <= place < count:
            values[:, place] = rows.values[:, number]
    out = Twin(case.builder.write_rows(table.tensor, index.tensor, rows.tensor), values)
    case.replaces += [(case.want(out), "x0")] * is_kept
    for read in (out, table):
        if random.random() < 0.4:
            indices, places = _index(case, (outer, 3, inner), count)
            case.want(Twin(case.builder.gather(read.tensor, indices), read.values[places]))
            if random.random() < 0.3:  # a check that needs it, and passes
                small = case.convert(read, "int32").tensor
                case.builder.check_indices("small", small, range(-3, 4), out.tensor)


def top_k(case):
    shape = case.sizes(ANY, [*SHORT, *LONG, 4097, 20_000], most=40_000)
    keys = case.operand("int64", shape, between=(-shape[1], case.random.choice([0, 1000])))
    k = min(shape[1], case.random.choice([0, *SHORT, shape[1]]))
    places = np.argsort(-keys.values, kind="stable")[:, :k]
    case.want(Twin(case.builder.top_k(keys.tensor, k), places))


def index_check(case):
    indices = case.operand(
        case.dtype(INDICES), any_shape(case), between=(-3, case.random.randint(3, 4))
    )
    out = case.convert(indices, indices.dtype)
    if (indices.values == 4).any():
        case.refusal = f"got 4 at {np.argwhere(indices.values == 4)[0].tolist()}"
    case.builder.check_indices("indices", indices.tensor, range(-3, 4), out.tensor)
    case.want(out)


def assemble(case):
    """Parts that fill the result, as in a concatenation, or leave gaps, as in a padding."""
    random, dtype, shape = (
        case.random,
        case.dtype(EVERY_DTYPE),
        (*any_shape(case), *any_batch(case)),
    )
    shape = shape or (1,)
    axis, has_gaps = random.randrange(len(shape)), random.random() < 0.5
    whole, cut = range(shape[axis]), random.randint(0, shape[axis])
    spans = random.choice([(whole[:cut], whole[cut:]), (whole[::2], whole[1::2]), (whole[::-1],)])
    regions, parts, values = [], [], np.zeros(shape)
    for span in spans:
        region = [any_span(case, size) if has_gaps else range(size) for size in shape]
        region[axis] = span
        regions.append(tuple(region))
        parts.append(case.operand(dtype, tuple(map(len, region))))
        values[np.ix_(*region)] = parts[-1].values
    out = case.builder.assemble([part.tensor for part in parts], regions, shape)
    case.want(Twin(out, values))
