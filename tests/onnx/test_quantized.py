"""A file's own quantization is computed as the file says."""

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnxruntime import quantization

from opserve_kernels.errors import OpError
from tests.graphs.test_rows import can_batch
from tests.onnx.support import Imported, assert_close, by_onnx_runtime, noise, parsed
from tests.onnx.test_models import MINILM, tokens

BACKENDS = pytest.mark.parametrize(
    "backend",
    ["numpy", *(pytest.param(name, marks=pytest.mark.slow) for name in ("llvm", "simulated"))],
)
NETWORK = """g (float[n, 3, 12, 12] x) => (float[n, 10] y) {
    first = Conv<pads=[1, 1, 1, 1]>(x, w1, b1)
    positive = Relu(first)
    second = Conv<pads=[1, 1, 1, 1]>(positive, w2)
    both = Add(positive, second)
    small = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(both)
    flat = Flatten(small)
    y = MatMul(flat, w3)
}"""
KINDS = onnx.TensorProto.UINT8, onnx.TensorProto.FLOAT, onnx.TensorProto.UINT8
IMAGES = {"x": noise(4, 3, 12, 12)}


@pytest.fixture
def network(tmp_path):
    """The paths of a float32 file, and of the quantized one to be."""
    weights = {"w1": noise(16, 3, 3, 3), "w2": noise(16, 16, 3, 3) / 12, "w3": noise(576, 10)}
    onnx.save(parsed(NETWORK, b1=noise(16), **weights), tmp_path / "float.onnx")
    return tmp_path / "float.onnx", tmp_path / "quantized.onnx"


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self._batches = iter([{"x": noise(16, 3, 12, 12)}])

    def get_next(self):
        return next(self._batches, None)


@BACKENDS
def test_a_statically_quantized_network(network, backend):
    """A sum in another order may round the other way, and so be one step off."""
    quantization.quantize_static(*network, Calibration(), per_channel=True)
    model = onnx.load(network[1])
    assert [node.op_type for node in model.graph.node].count("QuantizeLinear") > 4
    step = next(
        onnx.numpy_helper.to_array(t) for t in model.graph.initializer if t.name == "y_scale"
    )
    steps = abs(Imported(model)(IMAGES, backend)["y"] - by_onnx_runtime(model, IMAGES)["y"]) / step
    assert steps.max() < 1.01
    assert np.mean(steps == 0) >= 0.9
    assert can_batch(model, IMAGES)


@BACKENDS
def test_a_dynamically_quantized_network_has_the_same_bits_and_is_not_batched(network, backend):
    quantization.quantize_dynamic(*network, weight_type=quantization.QuantType.QUInt8)
    model = onnx.load(network[1])
    assert {"ConvInteger", "MatMulInteger"} <= {node.op_type for node in model.graph.node}
    assert_close(Imported(model)(IMAGES, backend), by_onnx_runtime(model, IMAGES), 0)
    assert not can_batch(model, IMAGES)


@pytest.mark.slow  # it downloads a model
def test_minilm_as_quantized():
    """One rounding that goes the other way changes all that follow it. So the whole is only close,
    and then each of our quantizations is compared with ONNX Runtime's, and replaced by it."""
    model = onnx.load(hf_hub_download(MINILM, "onnx/model_quantized.onnx"))
    graph, inputs, port = model.graph, tokens(3, 64), onnx.helper.make_tensor_value_info
    nodes = [node for node in graph.node if node.op_type == "DynamicQuantizeLinear"]
    kinds = {name: kind for node in nodes for name, kind in zip(node.output, KINDS, strict=True)}
    graph.output.extend(port(name, kind, None) for name, kind in kinds.items())
    theirs = by_onnx_runtime(model, inputs)
    both = [each["last_hidden_state"] for each in (Imported(model)(inputs, "llvm"), theirs)]
    assert (np.prod(both, 0).sum(2) / np.linalg.norm(both, axis=3).prod(0)).mean() > 0.99
    for node in nodes:
        node.output[:] = [f"our {name}" for name in node.output]
    graph.input.extend(graph.output[1:])
    for output in graph.output[1:]:
        output.name = f"our {output.name}"
    ours = Imported(model)(inputs | {name: theirs[name] for name in kinds}, "llvm")
    assert len(ours) == 1 + 3 * 24
    for (name, expected), got in zip(theirs.items(), ours.values(), strict=True):
        if expected.dtype == np.uint8:
            steps = abs(got.astype(int) - expected)
            assert steps.max() <= 1
            assert steps.mean() < 1e-3
        else:
            assert_close({name: got}, {name: expected})


@BACKENDS
@pytest.mark.parametrize("terms", [258, 259, 3001])
def test_integer_sums_are_exact_beyond_what_float32_holds(terms, backend):
    text = "g (uint8[m, k] a) => (int32[m, 3] y) { y = MatMulInteger(a, b, a_zero, b_zero) }"
    a = np.random.default_rng(0).integers(0, 256, (4, terms), np.uint8)
    a[0], b = 255, np.tile(np.int8([127, -128, 3]), (terms, 1))
    zeros = {"a_zero": np.uint8([0, 255, 7, 128]), "b_zero": np.int8([-128, 127, 0])}
    expected = (a.astype(int) - zeros["a_zero"][:, None]) @ (b.astype(int) - zeros["b_zero"])
    y = Imported(parsed(text, b=b, **zeros))({"a": a}, backend)["y"]
    np.testing.assert_array_equal(y, expected)


def test_small_weights_are_summed_in_float32():
    text = "g (uint8[m, 1000] a) => (int32[m, 2] y) { y = MatMulInteger(a, b) }"
    imported = Imported(parsed(text, b=np.full((1000, 2), -65, np.int8)))
    inputs = {"a": np.full((1, 1000), 255, np.uint8)}
    assert "float64" not in {step.out.dtype for step in imported.program(inputs).steps}
    assert imported(inputs)["y"].tolist() == [[-65 * 255_000] * 2]


def test_quantizing_rounds_ties_to_even_and_saturates():
    text = "g (float[n] x) => (int8[n] y) { y = QuantizeLinear(x, scale, zero) }"
    x = np.float32([1, 3, -1, -3, 5, 1e7, 3e38, np.inf, -1e7, -np.inf])
    y = Imported(parsed(text, scale=np.float32(2), zero=np.int8(1)))({"x": x})["y"]
    assert y.tolist() == [1, 3, 1, -1, 3, 127, 127, 127, -128, -128]


def test_zeros_are_quantized_as_onnx_runtime_does():
    text = "g (float[n] x) => (uint8[n] y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear(x) }"
    model, inputs = parsed(text), {"x": np.zeros(3, np.float32)}
    assert_close(Imported(model)(inputs), by_onnx_runtime(model, inputs), 0)


def test_a_scale_of_the_wrong_length_is_refused():
    text = "g (int8[2, 3] x) => (float[2, 3] y) { y = DequantizeLinear(x, scale) }"
    with pytest.raises(OpError, match=r"x_scale: expected the shape \[3\]"):
        Imported(parsed(text, scale=noise(2)))
