"""A masked or zero element sends back no NaN, and a NaN that reaches the result is not hidden."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opserve_kernels
from tests.graphs.support import OPS, backend, checked, node, run_executable
from tests.ops.records.functions import FUNCTIONS
from tests.ops.routes import on_backends

SPOILT = np.float32([[0, -0.0, -1, np.inf, -np.inf, np.nan, 1e-45, 3e38]])
ROWS = np.float32([[1, 2, 4], [0, 0, 0], [-np.inf] * 3, [1, np.nan, 2], [np.inf, 1, 0]])


def gradient(nodes, **inputs):
    """Of the sum of `y`, by `x`."""
    program, attrs = checked(nodes, inputs, ["x@GRAD"], "y")
    return run_executable(backend("llvm").compile(program), attrs, inputs)["x@GRAD"]


@on_backends
@pytest.mark.parametrize("name", [*FUNCTIONS, "gelu", "multiply", "divide", "pow"])
def test_an_element_that_is_not_used_has_the_gradient_0(run, name):
    given = dict(zip(OPS[name].inputs, np.broadcast_arrays(SPOILT, SPOILT.T), strict=False))
    for found in run(f"{name}_grad", given | {"out_grad": np.zeros((8, 8), "f4")}).values():
        assert_array_equal(found, 0)


@pytest.mark.parametrize(
    ("name", "attrs"),
    [
        ("softmax", {}),
        ("log_softmax", {}),
        ("layer_norm", {"epsilon": 0}),
        ("rms_norm", {"epsilon": 0}),
    ],
)
def test_a_row_that_is_not_used_has_the_gradient_0(name, attrs):
    nodes = [node(name, "x", "rows", **attrs), node("where", "kept rows zero", "y")]
    kept, zero = np.arange(ROWS.size).reshape(ROWS.shape) == 0, np.zeros((), "f4")
    found = gradient(nodes, x=ROWS, kept=kept, zero=zero)
    assert_array_equal(found[1:], 0)
    assert_array_equal(found[:1], gradient(nodes, x=ROWS[:1], kept=kept[:1], zero=zero))
    assert np.isnan(gradient(nodes, x=ROWS, kept=~kept, zero=zero)[3]).all()


def test_a_masked_row_leaves_a_norms_weight_gradient_alone():
    upstream, weight = np.float32([[1, 2, 3], *[[0] * 3] * 4]), np.ones(3, "f4")
    whole, first = (
        opserve_kernels.run(
            "layer_norm_grad", {"x": ROWS[:n], "weight": weight, "out_grad": upstream[:n]}
        )["weight_grad"]
        for n in (5, 1)
    )
    assert_array_equal(whole, first)


def test_a_length_that_is_spelled_out_has_the_gradient_0_at_0():
    nodes = [node("multiply", "x x", "s"), node("sum", "s", "t", axis=1), node("sqrt", "t", "y")]
    found = gradient(nodes, x=np.float32([[0, 0], [3, 4], [0, np.nan]]))
    np.testing.assert_allclose(found, [[0, 0], [0.6, 0.8], [np.nan, np.nan]], 1e-6)


def test_an_infinite_slope_that_is_used_stays_infinite():
    assert gradient([node("sqrt", "x", "y")], x=np.float32([0, 4])).tolist() == [np.inf, 0.25]
