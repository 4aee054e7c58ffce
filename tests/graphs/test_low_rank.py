"""Products with weight + scale·a·b, which form neither that sum nor its gradient."""

import numpy as np
import pytest

from tests.graphs import support as graphs
from tests.graphs.support import node
from tests.ops.accuracy import assert_same_bits
from tests.support.programs import require

SCALE = -0.75
ADAPT = node("add_low_rank", "w a b", "sum", scale=SCALE)
WANTED = ["y", "x@GRAD", "a@GRAD", "b@GRAD"]
# The nodes that make y, and the same with NumPy. The weight is [256, 320].
USES = {
    "matmul": ([node("matmul", "x sum", "y")], lambda x, w: x @ w),
    "mul, whose gradient is explicit": ([node("mul", "x sum", "y")], lambda x, w: x @ w),
    "there and back through its transpose": (
        [node("matmul", "x sum", "h"), node("matmul", "h sum", "y", transpose_y=True)],
        lambda x, w: x @ w @ w.T,
    ),
    "a transpose of its own": (
        [
            node("transpose", "sum", "turned", perm=[1, 0]),
            node("matmul", "x turned", "y", transpose_y=True),
        ],
        lambda x, w: x @ w,
    ),
}


def drawn(dtype="f8", rows=5, sides=(256, 320)):
    shapes = {"x": (rows, sides[0]), "w": sides, "a": (sides[0], 3), "b": (3, sides[1])}
    random = np.random.default_rng(0)
    return {name: (random.normal(size=shape) / 8).astype(dtype) for name, shape in shapes.items()}


def assert_follows(formula, got, inputs, tolerance):
    """The result follows the full formula, and the gradients of Σy its finite differences."""
    given = {name: array.astype(float) for name, array in inputs.items()}

    def y(x, w, a, b):
        return formula(x, w + SCALE * a @ b)

    expected = y(**given)
    np.testing.assert_allclose(got["y"], expected, atol=tolerance * abs(expected).max(), rtol=0)
    for name in (name for name in given if f"{name}@GRAD" in got):
        gradient = got[f"{name}@GRAD"].astype(float)
        for seed in range(3):
            step = np.random.default_rng(seed).normal(size=gradient.shape) * 1e-4
            up, down = (y(**given | {name: given[name] + s}).sum() for s in (step, -step))
            allowed = tolerance * np.linalg.norm(gradient * step)
            assert (gradient * step).sum() == pytest.approx((up - down) / 2, abs=allowed), name


def largest_made(program):
    return max(step.out.size for step in program.steps)


@pytest.mark.parametrize(
    "backend", ["llvm", "numpy", pytest.param("simulated", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize(("nodes", "formula"), USES.values(), ids=USES)
def test_a_product_forms_no_matrix_of_the_weights_size(nodes, formula, rows, backend):
    if backend == "simulated":
        require("g++")
    inputs = drawn(rows=rows)
    program, attrs = graphs.checked([ADAPT, *nodes], inputs, WANTED, "y")
    assert largest_made(program) <= 9 * 320
    got = graphs.run_program(graphs.backend(backend), program, attrs, inputs)
    assert_follows(formula, got, inputs, 1e-7)
    if backend == "llvm":
        assert_same_bits(graphs.run_packed(graphs.backend(backend), program, attrs, inputs), got)


@pytest.mark.parametrize(("x", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.02)])
def test_a_16_bit_weight_is_neither_widened_nor_rounded_with_its_change(x, tolerance):
    inputs = drawn("f4")
    inputs |= {"x": inputs["x"].astype(x), "w": inputs["w"].astype("bfloat16")}
    nodes = [ADAPT, node("cast", "sum", "cast", dtype=x), node("matmul", "x cast", "y")]
    program, attrs = graphs.checked(nodes, inputs, WANTED, "y")
    assert largest_made(program) <= 5 * 320
    got = graphs.run_packed(graphs.backend("llvm"), program, attrs, inputs)
    assert_follows(np.matmul, {**got, "y": got["y"].astype(float)}, inputs, tolerance)


OTHER_USES = {
    "a map": (
        [node("tanh", "sum", "bent"), node("matmul", "x bent", "y")],
        lambda x, w: x @ np.tanh(w),
    ),
    "on the left too": (
        [node("matmul", "x sum", "h"), node("matmul", "sum h", "y", transpose_y=True)],
        lambda x, w: w @ (x @ w).T,
    ),
    "another shape": (
        [
            node("reshape", "sum", "other", shape=[6, 4]),
            node("matmul", "x other", "y", transpose_y=True),
        ],
        lambda x, w: x @ w.reshape(6, 4).T,
    ),
    "twice over": (
        [node("add_low_rank", "sum a b", "again", scale=0), node("matmul", "x again", "y")],
        np.matmul,
    ),
}


@pytest.mark.parametrize(("nodes", "formula"), OTHER_USES.values(), ids=OTHER_USES)
def test_any_other_use_gets_the_sum(nodes, formula):
    inputs = drawn(sides=(4, 6))
    got = graphs.run_graph(
        graphs.backend("numpy"), [ADAPT, *nodes], inputs, [*WANTED, "w@GRAD"], "y"
    )
    assert_follows(formula, got, inputs, 1e-6)


def test_a_gradient_that_doubles_again_and_again_takes_few_steps():
    doubling = [node("add", f"sum{'+' * n} sum{'+' * n}", f"sum{'+' * (n + 1)}") for n in range(40)]
    nodes, inputs = [ADAPT, *doubling, node("matmul", f"x sum{'+' * 40}", "y")], drawn(sides=(4, 6))
    got = graphs.run_graph(graphs.backend("numpy"), nodes, inputs, WANTED, "y")
    assert_follows(lambda x, w: x @ w * 2.0**40, got, inputs, 1e-6)
