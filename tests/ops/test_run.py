"""The options of `opserve_kernels.run`."""

import numpy as np
import pytest

import opserve_kernels
from opserve_kernels import OpError
from tests.ops.routes import on_backends

X = np.arange(24, dtype="float32").reshape(4, 6)
TRIPLE = {"scale": 3}


def misaligned(array):
    moved = np.empty(array.nbytes + 1, "uint8")[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


LAYOUTS = {
    "plain": X.copy,
    "fortran": lambda: np.asfortranarray(X),
    "strided": lambda: np.repeat(X, 2, axis=1)[:, ::2],
    "reversed": lambda: X[::-1].copy()[::-1],
    "misaligned": lambda: misaligned(X),
}


@on_backends
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_may_be_read_written_or_both(run, layout):
    assert (run("scale", {"x": LAYOUTS[layout]()}, TRIPLE)["out"] == 3 * X).all()
    buffer = LAYOUTS[layout]()
    assert run("scale", {"x": X}, TRIPLE, out={"out": buffer})["out"] is buffer
    assert (buffer == 3 * X).all()
    run("scale", {"x": buffer}, TRIPLE, out={"out": buffer})
    assert (buffer == 9 * X).all()


@on_backends
def test_swapped_bytes_repeated_rows_and_numpy_scalars(run):
    for x in (X.astype(">f4"), np.broadcast_to(X[1], X.shape), np.float64(2.5), np.array(2, ">f2")):
        out = run("scale", {"x": x}, {"scale": np.float32(3)})["out"]
        assert (out.dtype.name, out.dtype.isnative) == (x.dtype.name, True)
        assert out.tolist() == (3 * x).tolist()


@on_backends
def test_out_may_overlap_an_input(run):
    line = np.arange(70_001, dtype="float32")
    run("scale", {"x": line[:-1]}, TRIPLE, out={"out": line[1:]})
    assert (line[1:] == 3 * np.arange(70_000)).all()
    square = X[:, :4].copy()
    expected = square @ square
    run("mul", {"x": square, "y": square}, out={"out": square})
    assert (square == expected).all()


@on_backends
def test_outputs_that_equal_an_input_have_their_own_memory(run):
    first, second = run("add_grad", {"x": X, "y": X, "out_grad": X}).values()
    assert (first == X).all()
    assert (second == X).all()
    assert not any(np.shares_memory(*pair) for pair in ((first, second), (first, X), (second, X)))


@on_backends
def test_out_and_outputs_combine(run):
    mask = np.empty(8, "uint8")
    call = ("dropout", {"x": [1] * 8}, {"seed": 42})
    assert list(run(*call, out={"Mask": mask})) == ["out", "Mask"]
    assert mask.tolist() == [1, 0, 0, 0, 1, 0, 1, 0]
    assert list(run(*call, outputs=["mask"])) == ["mask"]


@pytest.mark.parametrize(
    ("op", "inputs", "dtype", "expected"),
    [
        ("add", {"x": [1, 2], "y": 0.5}, "float32", [1.5, 2.5]),
        ("add", {"x": (0.1,), "y": np.zeros(1)}, "float64", [0.1]),
        ("add", {"x": np.ones(1, "bfloat16"), "y": [2]}, "bfloat16", [3]),
        ("dropout_grad", {"mask": [True, False], "out_grad": [1, 1]}, "float32", [2, 0]),
        ("label_smooth", {"label": [[]], "prior_dist": None}, "float32", [[]]),
    ],
)
def test_lists_take_the_dtype_that_the_op_needs(op, inputs, dtype, expected):
    (result,) = opserve_kernels.run(op, inputs).values()
    assert (result.dtype, result.tolist()) == (dtype, expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"op": "gleu"}, "unknown op 'gleu' .did you mean 'gelu'"),
        ({"backend": "metal"}, "unknown back end 'metal'"),
        ({"threads": 0}, "threads: expected at least 1"),
        ({"outputs": ["mask"]}, "gelu: unknown output 'mask'"),
        ({"out": {"out": np.empty(24, "float32")}}, r"float32 \[4, 6\] array, got float32 \[24\]"),
        ({"out": {"out": np.empty((4, 6))}}, "got float64"),
        ({"out": {"out": np.broadcast_to(X, X.shape)}}, "read-only"),
        ({"out": {"out": [0] * 24}}, "got list"),
        *(({"inputs": {"x": x}}, "gelu: x: ") for x in ([[1], [1, 2]], [None], [1e39], "text")),
        ({"inputs": {"x": np.ones(2, complex)}}, "gelu: x: .* got complex128"),
        ({"inputs": {"x": np.ones((1,) * 17)}}, "gelu: x: expected a rank of at most 16"),
        ({"op": "one_hot", "inputs": {"x": [0.5]}, "attrs": {"num_classes": 2}}, "one_hot: x: "),
    ],
)
def test_a_wrong_call_says_why(call, message):
    with pytest.raises(OpError, match=message):
        opserve_kernels.run(**{"op": "gelu", "inputs": {"x": X}, **call})
