"""Each way in which the CPU back ends cut up a matrix product."""

import numpy as np
import pytest
from threadpoolctl import threadpool_info

from opserve_kernels import run
from opserve_kernels.dtypes import FLOATS, NUMPY_DTYPES

SIDES = {
    "one cell": (3, 5, 7),
    "a grid of cells": (301, 259, 275),
    "a row by a large matrix": (1, 701, 653),
    "a row by a matrix of whole vectors": (1, 512, 256),
    "a large matrix by a column": (653, 701, 1),
    "a few rows by a large matrix": (5, 653, 701),
    "a large matrix by a few columns": (701, 653, 3),
    "rows longer than a panel": (2, 200_003, 3),
    "an outer product": (131, 1, 67),
    "one element": (1, 1, 1),
}


@pytest.mark.parametrize("threads", [1, 3, 4])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("sides", SIDES.values(), ids=SIDES)
def test_products_of_small_integers_are_exact(sides, dtype, threads, monkeypatch):
    monkeypatch.setattr("opserve_kernels.backends.blas.PANEL_ELEMENTS", 100_000)
    m, k, n = sides
    random = np.random.default_rng(0)
    x, y, g = (random.integers(-2, 3, shape) * 1.0 for shape in ((m, k), (k, n), (m, n)))
    given = {"x": x, "y": y, "out_grad": g}
    given = {name: array.astype(NUMPY_DTYPES[dtype]) for name, array in given.items()}
    got = run("mul_grad", given, threads=threads)
    got |= run("mul", {"x": given["x"], "y": given["y"]}, threads=threads)
    for name, expected in {"out": x @ y, "x_grad": g @ y.T, "y_grad": x.T @ g}.items():
        assert np.array_equal(got[name], expected.astype(NUMPY_DTYPES[dtype])), name


def test_the_programs_own_blas_threads_are_left_as_they_were():
    before = threadpool_info()
    run("mul", {"x": np.ones((300, 300)), "y": np.ones((300, 300))}, threads=1)
    assert threadpool_info() == before
