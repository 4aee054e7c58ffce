"""Products, in every format and precision."""

import functools
import math

import numpy as np

from opserve_kernels.ir.formats import FORMATS
from opserve_kernels.ir.low_rank import add_terms
from tests.backends.narrow_reference import narrow_product
from tests.backends.paths.cases.common import (
    ANY,
    SHORT,
    VECTORS,
    any_batch,
    mapped,
    weight,
)
from tests.backends.paths.twins import Twin, rounded


def _unfolded(case, dtype, shape):
    """A right operand that has several axes down and along, as a convolution's windows do."""
    *batch, terms, columns = shape
    down, along = (
        case.random.choice([n for n in range(1, 10) if size % n == 0]) for size in (terms, columns)
    )
    source = case.operand(dtype, (*batch, down, terms // down, along, columns // along))
    return case.reshape(source, shape)


def _windows(case, dtype, shape):
    """A left operand whose rows overlap, and which has several axes down and along."""
    *batch, rows, terms = shape
    across, size = (
        case.random.choice([n for n in range(1, 10) if each % n == 0]) for each in (rows, terms)
    )
    image = case.operand(dtype, (*batch, rows // across, terms // size, across + size - 1))
    *leading, down, channels, within, between = range(len(image.shape) + 1)
    values = np.lib.stride_tricks.sliding_window_view(image.values, across, -1)
    windows = Twin(case.builder.windows(image.tensor, within, size, 1, 1), values)
    windows = case.transpose(windows, [*leading, down, between, channels, within])
    return case.reshape(windows, shape)


def product(case):
    random, format, batch = case.random, case.format(), any_batch(case)
    aim = random.choice(["any", "any", "streamed", "turned", "turned", "packed", "unfolded"])
    aim = random.choice(["outer", "long", "wide"]) if random.random() < 0.06 else aim
    rows, terms, columns = case.sizes(
        *{
            "streamed": ([1, 2, 3, 5, 6, 7], ANY, [*ANY, *VECTORS, 4160]),
            "turned": ([1, 1, 2, 2, 3], [*VECTORS, *VECTORS, *SHORT], [*ANY, *VECTORS]),
            "packed": (ANY, [63, 64, 65, 256, 300], [64, 65, 96, 128, 257]),
            "outer": ([255, 256, 257], [1], [256, 257]),
            "wide": ([7, 8, 20], [7, 33, 257], [256, 513, 1030]),
            "long": ([1, 2, 7, 385, 400], [2, 257, 513, 800], [1, 16, 65, 257]),
        }.get(aim, (ANY, ANY, ANY)),
        most=(3_000_000 if aim == "long" else 500_000) // math.prod(batch),
    )
    left, shape = (*batch, rows, terms), (*batch, terms, columns)
    has_windows = rows and terms and random.random() < 0.15
    if has_windows:
        a = _windows(case, format.left, left)
    else:
        a = case.operand(format.left, left, contiguous=-2 if aim == "wide" else None)
    if aim in ("packed", "unfolded"):
        b = (weight if aim == "packed" else _unfolded)(case, format.right, shape)
    else:
        b = case.operand(format.right, shape, contiguous={"streamed": -1, "turned": -2}.get(aim))
    order = random.sample(range(len(shape)), len(shape)) if random.random() < 0.25 else None
    out = case.matmul(a, b, order)
    if random.random() < 0.35:
        if random.random() < 0.2:
            case.want(out, order)
        out, order = mapped(case, out), None
    case.want(out, order)


def running_sum(case):
    """Of products, as the gradient of a weight that is used several times is."""
    rows, terms, columns = case.sizes(SHORT, SHORT, [*SHORT, 64], most=20_000)
    a = case.operand("float32", (rows, terms))
    products = (case.matmul(a, case.operand("float32", (terms, columns))) for _ in range(3))
    case.want(functools.reduce(functools.partial(case.map, add_terms, np.add), products))


def narrow(case):
    random, batch = case.random, any_batch(case)
    precision = random.choice(["int8", "bfloat16"])
    format = random.choice([f for f in FORMATS.values() if f.sum == "float32"])
    rows, terms, columns = case.sizes(
        [*ANY, 200], [*ANY, 384, 416, 800], [*ANY, 400], most=1_000_000 // math.prod(batch)
    )
    a, shape = case.operand(format.left, (*batch, rows, terms)), (*batch, terms, columns)
    make = random.choice([weight, weight, _unfolded, type(case).operand, type(case).operand])
    b = make(case, format.right, shape)
    order = random.sample(range(len(shape)), len(shape)) if random.random() < 0.25 else None
    tensor = case.builder.matmul(a.tensor, b.tensor, order, precision)
    values = a.values @ b.values  # which bfloat16 holds exactly
    if precision == "int8" and a.values.size and b.values.size:
        values = narrow_product(a.values, b.values, precision)
    out = Twin(tensor, rounded(values, tensor.dtype))
    if random.random() < 0.35:
        out, order = case.map(abs, abs, out), None
    case.want(out, order)
