"""Check that an installed service runs an ONNX model."""

from opserve_client import Client
from tests.onnx.support import as_bytes, assert_close, by_onnx_runtime, tiny


def assert_serves_an_onnx_model(url):
    model, samples = tiny("distilgpt2")
    with Client(url) as ops:
        ops.put("tiny", as_bytes(model))
        for inputs in samples:
            reply = ops.call("tiny", inputs)
            assert reply.backend == "llvm"
            assert_close(reply.outputs, by_onnx_runtime(model, inputs))
