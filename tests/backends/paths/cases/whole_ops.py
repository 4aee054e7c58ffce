"""Steps and ops that are compared with their own results on plain copies."""

import functools

import numpy as np

from opserve_kernels.dtypes import FLOATS, NUMPY_DTYPES
from opserve_kernels.local import run_on
from opserve_kernels.ops.registry import builtin_ops
from tests.backends import attending
from tests.backends.paths.cases.common import (
    ANY,
    LONG,
    SHORT,
    TINY,
)
from tests.backends.paths.twins import Twin


def _attention_call(case):
    random, lengths = case.random, [1, 7, 24, 33, 64, 133, 260]
    batch, shared, group, queries, keys = case.sizes(
        TINY, [1, 2], [1, 2], lengths, lengths, most=70_000
    )
    size, other = case.sizes(SHORT, SHORT)
    shapes = {
        "query": (batch, queries, shared * group, size),
        "key": (batch, keys, shared, size),
        "value": (batch, keys, shared, other),
        "out_grad": (batch, queries, shared * group, other),
    }
    if random.random() < 0.3:
        shapes["mask"] = (queries, keys)
    return shapes, {"is_causal": random.random() < 0.3, "p": random.choice([0, 0.25]), "seed": 1}


def _layer_norm_call(case):
    shape = case.sizes(ANY, [*SHORT[3:], *LONG, 4097], most=40_000)
    return {"x": shape, "weight": shape[1:], "bias": shape[1:], "out_grad": shape}, {}


def _conv2d_call(case):
    batch, channels, filters, side = case.sizes(
        TINY, [1, 3, 33], [1, 5, 17, 64], [3, 8, 17], most=4000
    )
    window, stride, margin = (case.random.randint(*span) for span in ((1, 3), (1, 2), (0, 1)))
    made = (side + 2 * margin - window) // stride + 1
    shapes = {"x": (batch, channels, side, side), "weight": (filters, channels, window, window)}
    shapes["out_grad"] = (batch, filters, made, made)
    return shapes, {"strides": stride, "paddings": margin}


@functools.cache
def _plain_backend():
    from tests.backends.support import StepByStep  # once the CPU to compile for has been chosen

    return StepByStep(1)


def op(case):
    """An op or its gradient on views. It must have the bits of the plain path on plain copies."""
    calls = {"attention": _attention_call, "layer_norm": _layer_norm_call, "conv2d": _conv2d_call}
    name, dtype = case.random.choice([*calls, "attention"]), case.dtype(["float32", "bfloat16"])
    shapes, given = calls[name](case)
    if case.random.random() < 0.6:
        name += "_grad"
    else:
        del shapes["out_grad"]
    record = builtin_ops()[name]
    twins = {
        n: case.operand(dtype, shapes[n], between=(-2, 2)) for n in record.inputs if n in shapes
    }
    arrays = {n: twin.values.astype(NUMPY_DTYPES[dtype]) for n, twin in twins.items()}
    case.attrs = [record.parse_attrs(given.items())]
    case.tolerance = 1e-4 if dtype == "float32" else 0.02
    results = record.lower(case.builder, *case.attrs, {n: twin.tensor for n, twin in twins.items()})
    for output, values in run_on(_plain_backend(), record, arrays, given, None, {}).items():
        case.want(Twin(results[output], values.astype(np.float64)))


def attend(case):
    """The step on views. It must have its bits on plain copies, which must follow the formulas."""
    random, dtype = case.random, case.dtype([*FLOATS, "float32"])
    lengths = (0, 1, 2, 3, 7, 33, 70, case.sizes([100, 270], [20])[0])
    given = attending.random_case(random.getrandbits(32), lengths, [dtype], (1, 5, 16, 64, 64, 80))
    twins, given.orders = {}, {}
    for name, array in given.arrays.items():
        if array.dtype.kind == "i" or name == "mask":
            twins[name] = case.operand(array.dtype.name, array.shape, values=array)
        else:
            contiguous = random.choice([None, -1])
            twins[name] = case.operand(array.dtype.name, array.shape, contiguous=contiguous)
        given.arrays[name] = twins[name].values.astype(array.dtype, order="C")
    is_cut_short = random.random() < 0.2  # an op would refuse it
    given.longest = max(1, given.longest // 2) if is_cut_short else given.longest
    plain = given.run(_plain_backend())
    if not is_cut_short:
        attending.assert_right(given, plain)
    case.tolerance = 1e-4 if dtype in ("float32", "float64") else 0.02
    results = given.record(case.builder, {name: twin.tensor for name, twin in twins.items()})
    for name, values in plain.items():
        case.want(Twin(results[name], values.astype(np.float64)))
