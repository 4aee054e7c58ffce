"""What a call may give in place of a file's own values, and what it gets if it does not."""

import numpy as np
import onnx
import pytest

from opserve_kernels.errors import OpError
from tests.onnx.support import Imported, assert_close, by_onnx_runtime, noise, parsed


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"gain": np.array(5, np.float32)},
        {"picks": np.array([2, 2, 1, 0])},
        {"flip": np.array(True), "gain": np.array(-1, np.float32), "picks": np.array([1])},
    ],
)
def test_a_value_for_an_input_that_has_a_default_is_used(given):
    model = parsed(
        """g (float[3] x, float gain, int64[n] picks, bool flip) => (float[n] y) {
            picked = Gather(x, picks)
            twice = Add(gain, same)
            scaled = Mul(picked, twice)
            negated = Neg(scaled)
            y = Where(flip, negated, scaled)
        }""",
        gain=np.float32(2),
        same=np.float32(2),
        picks=[0, 2],
        flip=False,
    )
    inputs = {"x": noise(3), **given}
    assert_close(Imported(model)(inputs), by_onnx_runtime(model, inputs))


def test_a_default_that_decides_a_shape_is_used_and_another_value_is_refused():
    model = parsed("g (float[4] x, int64[2] to) => (float[a, b] y) {y = Reshape(x, to)}", to=[2, 2])
    assert Imported(model)({"x": noise(4)})["y"].shape == (2, 2)
    with pytest.raises(OpError, match="follows from constants and shapes, got 'to'"):
        Imported(model)({"x": noise(4), "to": np.array([1, 4])})


def test_an_old_opset_is_told_of_the_converter():
    model, x = parsed("g (float[3] x) => (float[3] y) {y = Relu(x)}", opset=8), {"x": noise(3)}
    with pytest.raises(OpError, match=r"onnx\.version_converter\.convert_version\(model, 9\)"):
        Imported(model)
    converted = onnx.version_converter.convert_version(model, 9)
    assert_close(Imported(converted)(x), by_onnx_runtime(model, x))


def test_a_copy_of_a_weight_follows_it_unless_it_is_given():
    text = """g (float[2] x) => (float[2] y) {
        second = Identity(first)
        once = Mul(x, first)
        y = Add(once, second)
    }"""
    model, x = Imported(parsed(text, first=np.float32([1, 2]))), np.float32([10, 10])
    assert model({"x": x, "first": np.float32([3, 4])})["y"].tolist() == [33, 44]
    assert model({"x": x, "second": np.float32([3, 4])})["y"].tolist() == [13, 24]


def test_a_batch_norm_in_training_mode_follows_the_file_unless_it_is_a_test():
    text = """g (float[n, 2] x) => (float[n, 2] y) {{
        y{more} = BatchNormalization<training_mode = {mode}>(x, scale, shift, mean, variance)
    }}"""
    names, x = ("scale", "shift", "mean", "variance"), {"x": noise(5, 2)}
    weights = dict(zip(names, abs(noise(4, 2)), strict=True))
    training = parsed(text.format(more=", a, b", mode=1), **weights)
    inference = parsed(text.format(more="", mode=0), **weights)
    assert_close(Imported(training)(x), by_onnx_runtime(training, x))
    assert_close(Imported(training)(x, is_test=True), by_onnx_runtime(inference, x))
