"""The steps that are not elementwise, on the simulated GPU, against NumPy."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opserve_kernels.backends.cuda.reduce import FAN_IN, plan_passes
from opserve_kernels.dtypes import FLOATS, NUMPY_DTYPES
from opserve_kernels.errors import OpError
from opserve_kernels.local import run_on
from opserve_kernels.ops import OPS
from opserve_kernels.steps import Matmul, Reduce, Tensor
from tests.support.simulated_gpu import simulated_backend

EDGES = [1, 2, FAN_IN - 1, FAN_IN, FAN_IN + 1, FAN_IN**2, FAN_IN**2 + 1]


def reduce_on(backend, reduction, x, axes):
    dtype = {"sum": "float64", "max": x.dtype.name, "argmax": "int64"}[reduction]
    out = np.empty([1 if axis in axes else size for axis, size in enumerate(x.shape)], dtype)
    step = Reduce(Tensor(1, dtype, out.shape), (Tensor(0, x.dtype.name, x.shape),), reduction, axes)
    result = backend.empty(dtype, out.size)
    backend.reduce(step, backend.upload(x.reshape(-1)), result)
    backend.download(result, out.reshape(-1))
    return out


def check_reductions(backend, dtype, terms):
    """Few distinct values make ties, and they are subnormal, which a flush to zero would hide."""
    random = np.random.default_rng(terms)
    for shape in [(1, terms, 1), (300, terms, 1), (3, terms, 5)]:
        x = random.integers(-9, 3, shape).astype(dtype) * np.finfo(dtype).smallest_subnormal
        x[1:2, random.integers(terms, size=2)] = np.nan
        x[2:3] = -np.inf
        expected = {
            "sum": x.sum(1, np.float64, keepdims=True),
            "max": x.max(1, keepdims=True),
            "argmax": x.argmax(1, keepdims=True),
        }
        for reduction, values in expected.items():
            np.testing.assert_array_equal(reduce_on(backend, reduction, x, (1,)), values)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("terms", EDGES)
def test_reductions_round_each_edge_with_ties_nans_and_subnormals(dtype, terms):
    check_reductions(simulated_backend(max_blocks=2), dtype, terms)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from([1, 2, 3, 35]), st.booleans()), max_size=5))
def test_any_set_of_axes(sizes_and_choices):
    shape = tuple(size for size, _ in sizes_and_choices)[:3] + (2,) * len(sizes_and_choices[3:])
    axes = tuple(axis for axis, (_, chosen) in enumerate(sizes_and_choices) if chosen)
    x = np.array(np.random.default_rng(0).integers(-999, 999, shape), np.float32)
    backend = simulated_backend()
    np.testing.assert_array_equal(reduce_on(backend, "sum", x, axes), x.sum(axes, keepdims=True))
    np.testing.assert_array_equal(reduce_on(backend, "max", x, axes), x.max(axes, keepdims=True))


def test_a_sum_accumulates_in_float64():
    x = np.array([2**24, *[1] * 2000], np.float32)
    assert reduce_on(simulated_backend(), "sum", x, (0,)) == 2**24 + 2000


def test_a_huge_reduction_takes_few_passes():
    assert len(plan_passes((2**35,), (0,))) == math.ceil(35 / math.log2(FAN_IN))


def check_products(backend, dtype):
    """Small integers, so that every sum is exact in every dtype."""
    random = np.random.default_rng(0)
    for rows, inner, columns in itertools.product([1, 5, 64], [1, 7, 32], [1, 3, 48]):
        shapes = {"x": (rows, inner), "y": (inner, columns), "out_grad": (rows, columns)}
        x, y, upstream = (random.integers(-2, 3, shape) for shape in shapes.values())
        typed = [array.astype(NUMPY_DTYPES[dtype]) for array in (x, y, upstream)]
        got = run_on(backend, OPS["mul"], dict(zip("xy", typed[:2], strict=True)), {}, None, {})
        got |= run_on(backend, OPS["mul_grad"], dict(zip(shapes, typed, strict=True)), {}, None, {})
        for name, exact in {
            "out": x @ y,
            "x_grad": upstream @ y.T,
            "y_grad": x.T @ upstream,
        }.items():
            np.testing.assert_array_equal(got[name].astype(float), exact)


@pytest.mark.parametrize("dtype", FLOATS)
def test_row_major_products_through_a_column_major_gemm(dtype):
    check_products(simulated_backend(), dtype)


def test_a_matrix_too_long_for_cublas_is_refused():
    a, b = Tensor(0, "float16", (1, 2**31)), Tensor(1, "float16", (2**31, 1))
    step = Matmul(Tensor(2, "float16", (1, 1)), (a, b), (False, False))
    with pytest.raises(OpError, match="below 2³¹ on a GPU, got 1, 2147483648 and 1"):
        simulated_backend().matmul(step, None, None, None)
