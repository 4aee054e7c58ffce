"""The work that bench/gpu.py times: each op's attributes and inputs, and PyTorch's equivalent."""

import math
from collections.abc import Callable

import numpy as np

from opserve_kernels.compiler.program import Program
from opserve_kernels.dtypes import ITEM_BYTES, NUMPY_DTYPES, HostArray, Shape, spec_of
from opserve_kernels.graph.lower import lower
from opserve_kernels.graph.model import Graph
from opserve_kernels.ops.attrs import Attrs
from opserve_kernels.ops.record import Op
from opserve_kernels.ops.registry import builtin_ops
from opserve_kernels.source import example_attrs

OPS = builtin_ops()
COLUMNS = 1024
# What replaces the attributes of an op's example. A derived gradient has its op's.
_ATTRS: dict[str, dict[str, object]] = {
    "expand": {"shape": [-1, COLUMNS]},
    "one_hot": {"num_classes": COLUMNS},
    "reshape": {"shape": [-1]},
    "scale": {"scale": 2, "bias": 0},
    "sgd": {"learning_rate": 0.1},
    "slice": {"axes": [0], "starts": [1], "ends": [-1]},
    "topk": {"k": 8},
}
CASES: dict[str, tuple[str, dict[str, object]]] = {
    **{name: (name, _ATTRS.get((op.derived_from or op).name, {})) for name, op in OPS.items()},
    "gelu tanh": ("gelu", {"approximate": True}),
    "gelu_grad tanh": ("gelu_grad", {"approximate": True}),
}
# PyTorch's single call for the same work, given torch.ops.aten and the op's inputs in order.
PYTORCH: dict[str, Callable[..., object]] = {
    "gelu": lambda aten, x: aten.gelu(x),
    "gelu tanh": lambda aten, x: aten.gelu(x, approximate="tanh"),
    "gelu_grad": lambda aten, x, grad: aten.gelu_backward(grad, x),
    "gelu_grad tanh": lambda aten, x, grad: aten.gelu_backward(grad, x, approximate="tanh"),
    "dropout": lambda aten, x: aten.native_dropout(x, 0.5, True),
    "dropout_grad": lambda aten, mask, grad: aten.native_dropout_backward(grad, mask, 2.0),
    "rrelu": lambda aten, x: aten.rrelu_with_noise(x, aten.empty_like(x), 1 / 8, 1 / 3, True),
    "rrelu_grad": lambda aten, x, noise, grad: aten.where(x > 0, grad, noise * grad),
    "label_smooth": lambda aten, label: aten.rsub(label, 0.2 / COLUMNS, -0.8),
    "label_smooth_grad": lambda aten, grad: grad * 0.8,
    "mul": lambda aten, x, y: x @ y,
    "mul_grad": lambda aten, x, y, grad: (grad @ y.T, x.T @ grad),
    "add": lambda aten, x, y: x + y,
    "multiply": lambda aten, x, y: x * y,
    "scale": lambda aten, x: x * 2,
    "sgd": lambda aten, param, grad: aten.add(param, grad, alpha=-0.1),
    "softmax": lambda aten, x: x.softmax(-1),
    "sum": lambda aten, x: x.sum(0),
    "mean": lambda aten, x: x.mean(0),
    "argmax": lambda aten, x: x.argmax(-1),
    "exp": lambda aten, x: x.exp(),
    "tanh": lambda aten, x: x.tanh(),
    "silu": lambda aten, x: aten.silu(x),
    "matmul": lambda aten, x, y: x @ y,
    "log_softmax": lambda aten, x: x.log_softmax(-1),
    "layer_norm": lambda aten, x, weight, bias: aten.layer_norm(x, [COLUMNS], weight, bias),
    "embedding": lambda aten, x, weight: aten.embedding(weight, x),
    "transpose": lambda aten, x: x.T.contiguous(),
}


def _shapes(elements: int) -> dict[str, dict[str, Shape]]:
    """For each op, the inputs that are not rows of COLUMNS. A product's are square, and a quarter
    of the size."""
    rows, side = elements // COLUMNS, math.isqrt(elements // 4) // 64 * 64
    squares: dict[str, Shape] = dict.fromkeys(["x", "y", "out_grad"], (side, side))
    norm: dict[str, Shape] = dict.fromkeys(["weight", "bias"], (COLUMNS,))
    heads: dict[str, Shape] = dict.fromkeys(["query", "key", "value"], (-(-rows // 64), 128, 4, 64))
    tokens: dict[str, Shape] = dict.fromkeys(heads, (-(-rows // 64) * 128, 4, 64))
    images = (-(-rows // 64), 8, 32, 32)
    return {
        **dict.fromkeys(["mul", "mul_grad", "matmul"], squares),
        **dict.fromkeys(["layer_norm", "rms_norm"], norm),
        "attention": {**heads, "mask": (128, 128)},
        "packed_attention": {**tokens, "offsets": (-(-rows // 64) + 1,), "bias": (4, 65)},
        "add_low_rank": {"a": (rows, 8), "b": (8, COLUMNS)},
        "write_rows": {"index": (rows,)},
        "conv2d": {"x": images, "weight": (8, 8, 3, 3), "bias": (8,)},
        "pool2d": {"x": images},
        "cross_entropy": {"label": (rows,)},
        "cross_entropy_with_softmax_grad": {"loss_grad": (rows, 1)},
        "embedding": {"x": (rows,)},
        "expand": {"x": (rows, 1)},
        "gather": {"index": (rows,)},
        "one_hot": {"x": (rows,)},
        "sum_grad": {"out_grad": (COLUMNS,)},
        "mean_grad": {"out_grad": (COLUMNS,)},
    }


def _random_input(op: Op, name: str, dtype: str, shape: Shape, rows: int) -> HostArray:
    if name == "offsets":
        return 128 * np.arange(shape[0], dtype=np.int64)
    random, declared = np.random.default_rng(0), op.input(name)
    values = random.standard_normal(65_537)
    if declared.is_float:
        values = (abs(values) if name == "moment2" else values).astype(NUMPY_DTYPES[dtype])
    elif declared.dtypes[0] == "int64":
        values = random.integers(min(rows, COLUMNS), size=values.size).astype(np.int64)
    else:
        values = (values > 0).astype(declared.dtypes[0])
    return np.resize(values, shape)


def _lower(op: Op, attrs: Attrs, inputs: dict[str, HostArray]) -> Program:
    specs = {name: spec_of(array) for name, array in inputs.items()}
    return lower(OPS, Graph.of_op(op.name, inputs, None, attrs.structure()), [attrs], specs)


def make_case(case: str, dtype: str, nbytes: int) -> tuple[Program, Attrs, dict[str, HostArray]]:
    """Each full-size float tensor has about `nbytes`."""
    name, given = CASES[case]
    op, elements = OPS[name], nbytes // ITEM_BYTES[dtype]
    attrs = op.parse_attrs({**example_attrs(op, dtype), **given}.items())
    forward, rows = op.derived_from or op, elements // COLUMNS
    shapes = _shapes(elements).get(forward.name, {})
    inputs = {
        port: _random_input(op, port, dtype, shapes.get(port, (rows, COLUMNS)), rows)
        for port in forward.inputs
        if port in forward.example_inputs
    }
    if op.derived_from:
        output = forward.outputs[0]
        shape = _lower(forward, attrs, inputs).results[output].shape
        inputs[f"{output}_grad"] = _random_input(op, f"{output}_grad", dtype, shape, rows)
    return _lower(op, attrs, inputs), attrs, inputs
