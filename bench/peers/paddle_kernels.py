"""Paddle's eager kernels, called as directly as its Python interface allows."""

from typing import Any

import paddle

from bench.cases import EPSILON, LOWER, UPPER, Array, Case, P, Run


def prepare(case: Case, inputs: dict[str, Array], threads: int) -> Run | None:
    if "16" in case.dtype:
        return None  # its CPU build lacks most of these
    paddle.base.core.set_num_threads(threads)
    ops, tensors = paddle._C_ops, {name: paddle.to_tensor(array) for name, array in inputs.items()}
    last = list(tensors.values())[-1]
    x, g, y = (tensors.get(name, last) for name in ("x", "out_grad", "y"))
    is_tanh = "tanh" in case.op

    def backward(forward: Any, source: Any) -> Run:
        """Its gradient kernels are reached only through autograd."""
        leaf = source.detach()
        leaf.stop_gradient = False
        out = forward(leaf)
        return lambda: paddle.grad([out], [leaf], [g], retain_graph=True)

    builders = {
        "gelu": lambda: lambda: [ops.gelu(x, is_tanh)],
        "gelu_grad": lambda: backward(lambda leaf: ops.gelu(leaf, is_tanh), x),
        "dropout": lambda: lambda: _with_mask(paddle.nn.functional.dropout(x, P)),
        "rrelu": lambda: lambda: _with_noise(x, ops.rrelu(x, LOWER, UPPER, False)),
        "rrelu_grad": lambda: backward(lambda leaf: ops.rrelu(leaf, 0.25, 0.25, False), x),
        "label_smooth": lambda: lambda: [ops.label_smooth(last, None, EPSILON)],
        "label_smooth_grad": lambda: backward(
            lambda leaf: ops.label_smooth(leaf, None, EPSILON), g
        ),
        "mul": lambda: lambda: [ops.matmul(x, y, False, False)],
        "mul_grad": lambda: lambda: [ops.matmul(g, y, False, True), ops.matmul(x, g, True, False)],
    }
    builder: Any = builders.get(case.op.replace("_tanh", ""))
    return builder() if builder else None  # dropout's gradient cannot be given a mask


def _with_mask(out: Any) -> list[Any]:
    """Paddle keeps its mask and its noise to itself, so the check works them out afterwards."""
    return [out, lambda: out != 0]


def _with_noise(x: Any, out: Any) -> list[Any]:
    return [out, lambda: paddle.where(x < 0, out / x, paddle.ones_like(x))]


def as_arrays(outputs: Any) -> list[Array]:
    return [(tensor() if callable(tensor) else tensor).numpy() for tensor in outputs]
