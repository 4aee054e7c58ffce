"""Light bfloat16 kernels convert in a way of their own, which must give ml_dtypes' bits."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from opserve_kernels import run

EVERY = np.arange(1 << 16, dtype=np.uint16).view(bfloat16)


def assert_rounds_as(got, exact):
    expected = exact.astype(bfloat16)
    is_nan = np.isnan(exact)
    assert np.array_equal(np.isnan(got.astype(np.float32)), is_nan)
    assert np.array_equal(got.view(np.uint16)[~is_nan], expected.view(np.uint16)[~is_nan])


@pytest.mark.parametrize("skipped", [0, 1], ids=["even", "odd"])
@pytest.mark.parametrize("other", [1, 1.5, -1 - 2**-7, 2**-126, 2.0**127, 0, np.inf, "shuffled"])
def test_every_value_times_another(other, skipped):
    """Times 1.5, half of all products are ties."""
    x = EVERY[skipped:]
    y = (
        np.random.default_rng(0).permutation(x)
        if other == "shuffled"
        else np.array(other, bfloat16)
    )
    got = run("multiply", {"x": x, "y": y}, backend="llvm")["out"]
    with np.errstate(all="ignore"):
        assert_rounds_as(got, x.astype(np.float32) * y.astype(np.float32))


@pytest.mark.parametrize("dtype", [np.uint8, np.bool_])
def test_each_byte_of_a_mask_meets_its_own_value(dtype):
    mask = np.random.default_rng(0).choice([0, 1, 128, 255], EVERY.size).astype(dtype)
    got = run("dropout_grad", {"mask": mask, "out_grad": EVERY}, {"p": 0.25}, backend="llvm")
    with np.errstate(all="ignore"):
        assert_rounds_as(
            got["x_grad"], EVERY.astype(np.float32) * (np.float32(4 / 3) * (mask != 0))
        )
