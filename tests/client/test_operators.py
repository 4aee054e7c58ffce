"""A graph's values, against NumPy's arrays."""

import operator

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from opserve_client import Graph, InvalidRequestError

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
EXACT = [operator.add, operator.sub, operator.mul]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
CUBE = np.arange(24.0).reshape(2, 3, 4)


def computed(ops, function, *given):
    """`function` returns a list, so that one request serves many cases."""
    g, inputs = Graph(), {f"x{number}": array for number, array in enumerate(given)}
    results = function(*map(g.input, inputs))
    g.output(**{str(number): value for number, value in enumerate(results)})
    return list(ops.run(g, inputs).outputs.values())


def assert_like_numpy(ops, function, *given):
    with np.errstate(all="ignore"):
        expected = function(*given)
    for found, wanted in zip(computed(ops, function, *given), expected, strict=True):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        np.testing.assert_array_equal(found.astype(float), wanted.astype(float))


@settings(max_examples=15)
@given(arrays.mutually_broadcastable_shapes(num_shapes=2, max_dims=3, min_side=0), st.integers(0))
def test_operators_broadcast_and_round_as_numpys_do(ops, shapes, seed):
    random = np.random.default_rng(seed)
    choices = np.float32([-2.5, -0.0, 0, 0.1, 1, 3, np.inf, np.nan])
    x, y = (np.array(random.choice(choices, shape)) for shape in shapes.input_shapes)

    def every(x, y):
        paired = [each(x, y) for each in (*EXACT, operator.truediv, *COMPARISONS)]
        return [*paired, -x, +x, abs(x), 1 / -x, (x < y) | ~(x > 0), (x < 2) & (y > 0)]

    assert_like_numpy(ops, every, x, y)


@pytest.mark.parametrize("dtype", [*FLOATS, np.int32, np.int64])
def test_a_number_takes_the_tensors_dtype(ops, dtype):
    is_float = dtype in FLOATS
    x = np.array([-3, 0.1, 7] if is_float else [-3, 0, 7]).astype(dtype)
    number = {np.int32: 2**24 + 1, np.int64: 2**53 + 1}.get(dtype, 0.1)
    operators = [*EXACT, operator.lt, operator.eq, *[operator.truediv] * is_float]

    def both_ways(x, number):
        return [each(*pair) for each in operators for pair in ((x, number), (number, x))]

    found = computed(ops, lambda x: both_ways(x, number), x)
    for result, wanted in zip(found, both_ways(x, dtype(number)), strict=True):
        assert (result.dtype, result.tobytes()) == (wanted.dtype, wanted.tobytes())


def test_infinity_nan_and_numpys_scalars_are_numbers_too(ops):
    def mixed(x):
        return [x > -np.inf, x + np.nan, np.float16(2) * x, x - np.uint8(1), sum([x, x]), x * True]

    assert_like_numpy(ops, mixed, np.float32([-1, 2]))


def test_a_number_takes_the_dtype_in_the_methods_that_choose(ops):
    def chosen(x):
        g = getattr(x, "graph", np)
        return [g.where(x > 0, x, 0.1), g.where(x > 0, -1, x), g.maximum(x, 0.1), g.minimum(0, x)]

    assert_like_numpy(ops, chosen, np.float64([-1, 2]))


@pytest.mark.parametrize("number", [0.5, 2**31, float("nan")])
def test_an_integer_tensor_refuses_a_number_that_it_would_round(ops, number):
    with pytest.raises(InvalidRequestError, match=r"int32, can hold.*cast the tensor first"):
        computed(ops, lambda x: [x * number], np.int32([1]))


def test_arrays_powers_products_and_layouts(ops):
    matrix = np.arange(8.0).reshape(4, 2)

    def several(x):
        products = [x @ matrix, matrix.T @ x[0].T, x[0, 0] @ x[1, 1], matrix[:, 0] - x]
        layouts = [x.T, x.reshape(4, -1), x.reshape((24,)), x.reshape(-1), x[0, 0, :1].reshape(())]
        return [*products, *layouts, (x - 5).astype(np.int32), x.astype(bool), x.astype("float32")]

    assert_like_numpy(ops, several, CUBE)
    squares, powers = computed(ops, lambda x: [(x - 5) ** 2, 2**x], CUBE)
    np.testing.assert_allclose([squares, powers], [(CUBE - 5) ** 2, 2**CUBE], rtol=1e-15)


@settings(max_examples=60)
@given(st.data(), arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
def test_any_basic_index_picks_what_numpys_does(ops, data, shape):
    keys = data.draw(st.lists(arrays.basic_indices(shape, allow_newaxis=True), min_size=4))
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    assert_like_numpy(ops, lambda x: [x[key] for key in keys], x)


def test_slices_past_the_ends_and_tensors_of_indices(ops):
    def picked(x, index):
        far = [x[:, -99:99], x[:, 99:], x[..., 10**30 : -(10**30) : -3], x[np.int64(1), ::-1]]
        return [*far, x[index], x[:, index, 1:], x[None, ..., index], x[..., [3, -4], None]]

    assert_like_numpy(ops, picked, CUBE, np.array([[1, -2], [0, 0]]))


def test_gradients_pass_through_operators_and_indices(ops):
    def slope(x):
        return x.graph.gradients(-(x.T[::2, 1] * x.T[::2, 1]) / 4 + 1, [x])

    expected = np.zeros_like(CUBE)
    expected[:, 1, ::2] = -CUBE[:, 1, ::2] / 2
    np.testing.assert_array_equal(computed(ops, slope, CUBE)[0], expected)


@pytest.mark.parametrize(
    ("mistake", "mention"),
    [
        (lambda x: x[2], r"index: expected a value in \[-2, 2\)"),
        (lambda x: x[0, 0, 0, 0], "axis"),
        (lambda x: x[:, :, :, :], "ax[ei]s"),
        (lambda x: x[0, 0, ..., 0, 0], "ax[ei]s"),
        (lambda x: x[..., 0, ...], "at most one"),
        (lambda x: x[::0], "strides"),
        (lambda x: x[0.5], "expected an integer"),
        (lambda x: x[:0.5], "a slice of integers"),
        (lambda x: x[True], "expected an integer"),
        (lambda x: x[[True, False]], "a mask"),
        (lambda x: x[np.array([True, False])], "a mask"),
        (lambda x: x[x > 0], "got bool"),
        (lambda x: x[[0], [1]], "one axis at a time"),
        (lambda x: x @ 2, "got the number 2"),
        (lambda x: x + None, "got None"),
        (lambda x: x + Graph().input("y"), "of another"),
        (lambda x: x + np.float32([1]), "float32"),
    ],
)
def test_what_cannot_mean_the_same_as_in_numpy_is_refused(ops, mistake, mention):
    with pytest.raises(InvalidRequestError, match=mention):
        computed(ops, lambda x: [mistake(x)], CUBE)


def test_python_is_not_given_a_truth_or_a_length_that_only_a_run_knows():
    g = Graph()
    x, y = g.input("x"), g.input("y")
    for ask in (lambda: bool(x < y), lambda: bool(x - y), lambda: list(x), lambda: max(x, y)):
        with pytest.raises(TypeError):
            ask()
    with pytest.raises(AttributeError, match=r"shapes\(\)"):
        _ = x.shape
    with pytest.raises(AttributeError, match=r"graph\.sum\(value"):
        x.sum()


def test_finding_a_value_in_a_list_adds_no_node():
    g = Graph()
    x, y = g.input("x"), g.input("y")
    assert [x, y].index(y) == 1
    assert x != y
    assert repr(g) == "<Graph of 0 nodes>"
