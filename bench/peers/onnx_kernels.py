"""ONNX Runtime with every graph optimisation, and its inputs and outputs bound beforehand."""

import numpy as np
import onnx
import onnxruntime

from bench.cases import CLASSES, EPSILON, Array, Case, P, Run


def _nodes(op: str) -> list[object]:
    node = onnx.helper.make_node
    nodes: dict[str, list[object]] = {
        "gelu": [node("Gelu", ["x"], ["out"])],
        "gelu_tanh": [node("Gelu", ["x"], ["out"], approximate="tanh")],
        "dropout": [node("Dropout", ["x", "p", "training"], ["out", "second"])],
        "rrelu_grad": [node("Mul", ["noise", "out_grad"], ["out"])],
        "label_smooth": [
            node("Mul", ["label", "kept"], ["h"]),
            node("Add", ["h", "prior"], ["out"]),
        ],
        "label_smooth_grad": [node("Mul", ["out_grad", "kept"], ["out"])],
        "mul": [node("MatMul", ["x", "y"], ["out"])],
        "mul_grad": [
            node("Gemm", ["out_grad", "y"], ["out"], transB=1),
            node("Gemm", ["x", "out_grad"], ["second"], transA=1),
        ],
    }
    return nodes.get(op, [])


def prepare(case: Case, inputs: dict[str, Array], threads: int) -> Run | None:
    nodes, helper = _nodes(case.op), onnx.helper
    if not nodes or case.dtype == "bfloat16":
        return None
    constants = {
        "p": np.array(P, np.float32),
        "training": np.array(True),
        "kept": np.array(1 - EPSILON, case.dtype),
        "prior": np.array(EPSILON / CLASSES, case.dtype),
    }
    names = ["out", "second"] if case.op in ("dropout", "mul_grad") else ["out"]
    graph = helper.make_graph(
        nodes,
        case.op,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in names],
        [onnx.numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
        return None
    outputs = [array.copy() for array in session.run(names, inputs)]
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    for name, array in zip(names, outputs, strict=True):
        binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def run() -> list[Array]:
        session.run_with_iobinding(binding)
        return outputs

    return run


def as_arrays(outputs: list[Array]) -> list[Array]:
    return outputs


def prepare_model(file: str, inputs: dict[str, Array], threads: int) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(file, options)
    return lambda: session.run(None, inputs)[0]
