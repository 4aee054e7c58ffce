"""Constant folding: evaluate shape arithmetic while lowering.

Nearly all of it is arithmetic on a few integers, for which NumPy has a shortcut here. Anything else
that a shape depends on is lowered as usual and run on the `numpy` back end, within a budget. Values
that no shape depends on, such as masks and positions, are left to run-time steps. So a program
holds no large array of its own, and its kernels are the same for every size.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opserve_kernels.backends.numpy.backend import NumpyBackend
from opserve_kernels.compiler.program import Program
from opserve_kernels.dtypes import FLOATS, HALVES, MAX_RANK, NUMPY_DTYPES, HostArray
from opserve_kernels.errors import OpError
from opserve_kernels.execute import execute
from opserve_kernels.ir.builder import AnyBuilder
from opserve_kernels.ir.tensor import Tensor
from opserve_kernels.onnx.limits import MAX_FOLDED_BYTES
from opserve_kernels.onnx.model import FileError, Node
from opserve_kernels.onnx.operators import moving

SMALL = 64  # a shortcut takes scalars, and vectors of at most this length
_STEP_BYTES = 1 << 13  # what a step costs the budget, however small it is


def numbers(node: Node, port: str, values: HostArray) -> tuple[Any, ...]:
    """Read a constant input as an attribute's numbers.

    Their count is limited to two per axis or one per output, since every node may read the same
    large constant.
    """
    if values.size > (most := max(2 * MAX_RANK, len(node.outputs))):
        raise FileError(f"{port}: expected at most {most} numbers, got {values.size}")
    return tuple(values.ravel().tolist())


def _divide(x: HostArray, y: HostArray) -> Any:
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


def _remainder(x: HostArray, y: HostArray, *, fmod: int) -> Any:
    return None if x.dtype.kind == "f" else (np.fmod if fmod else np.mod)(x, y)


def _gather(x: HostArray, index: HostArray, *, axis: int) -> Any:
    return x.take(index, axis) if x.ndim else None


def _slice(x: HostArray, **attrs: Any) -> Any:
    (span,) = moving.sliced(x.shape, **attrs)
    return x[list(span)]


def _concat(*parts: HostArray, axis: int) -> Any:
    is_small = sum(part.size for part in parts) <= SMALL
    return np.concatenate(parts, axis) if is_small and axis in (0, -1) else None


def _repeated(*, input: tuple[int, ...], value: Any = None) -> Any:
    is_small = len(input) == 1 and input[0] <= SMALL
    return np.full(input, np.float32(0) if value is None else value) if is_small else None


# Each gives exactly what the operator's steps would, or else None.
_SHORTCUTS: Mapping[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Mod": _remainder,
    "Neg": np.negative,
    "Abs": np.abs,
    "Sqrt": np.sqrt,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Reciprocal": np.reciprocal,
    "Max": lambda *parts: functools.reduce(np.maximum, parts),
    "Min": lambda *parts: functools.reduce(np.minimum, parts),
    "Equal": np.equal,
    "Less": np.less,
    "Greater": np.greater,
    "Not": np.logical_not,
    "Where": np.where,
    "Gather": _gather,
    "Slice": _slice,
    "Concat": _concat,
    "Reshape": lambda x, **attrs: x.reshape(moving.reshaped(x.shape, **attrs)),
    "Squeeze": lambda x, **attrs: x.reshape(moving.squeezed(x.shape, **attrs)),
    "Unsqueeze": lambda x, **attrs: x.reshape(moving.unsqueezed(x.shape, **attrs)),
}


def _cast(x: HostArray, dtype: str) -> Any:
    """Cast where NumPy is exact. It rounds twice to 16 bits, and does not saturate integers."""
    result = x.astype(NUMPY_DTYPES[dtype])
    if dtype in HALVES:
        return result if x.dtype == np.float32 else None
    is_exact = dtype in FLOATS or x.dtype.kind != "f" or (result == np.trunc(x)).all()
    return result if is_exact else None


def shortcut(node: Node, values: Sequence[Any], attrs: Mapping[str, Any]) -> HostArray | None:
    """Evaluate a node with NumPy, if it has a shortcut. Errors are left to its steps."""
    for value in values:
        is_small = isinstance(value, np.ndarray) and value.ndim <= 1 and value.size <= SMALL
        if not is_small or value.dtype.kind not in "biuf":  # bfloat16 is none of those
            return None
    name, result = node.operator.name, None
    try:
        with np.errstate(all="ignore"):
            if name == "Cast":
                result = _cast(values[0], node.dtypes[0])
            elif name == "ConstantOfShape" and node.decides_shapes:
                result = _repeated(**attrs)
            elif name in _SHORTCUTS:
                result = _SHORTCUTS[name](*values, **attrs)
    except (ValueError, IndexError, OverflowError):
        return None
    return None if result is None else np.asarray(result)


@functools.cache
def _backend() -> NumpyBackend:
    return NumpyBackend(threads=1)


class Budget:
    """Runs the steps of the nodes that have no shortcut, for one lowering."""

    def __init__(self) -> None:
        self._bytes = MAX_FOLDED_BYTES

    def evaluate(self, builder: AnyBuilder, tensors: Sequence[Tensor]) -> list[HostArray]:
        """Run the steps in `builder`, which belong to one node and read only constants."""
        results = {str(n): t if t.is_whole else builder.copy(t) for n, t in enumerate(tensors)}
        program = Program({}, results, builder.steps)
        self._bytes -= program.bytes_touched + program.flops + len(builder.steps) * _STEP_BYTES
        self._bytes -= sum(tensor.spec.nbytes for tensor in tensors)
        if self._bytes < 0:
            raise OpError(
                f"expected shapes that take at most {MAX_FOLDED_BYTES} bytes of arithmetic to "
                f"work out, got more, here for the shape {list(tensors[0].shape)}"
            )
        flat = {name: np.empty(t.size, NUMPY_DTYPES[t.dtype]) for name, t in results.items()}
        execute(_backend().compile(program), [], {}, flat)
        return [flat[name].reshape(tensor.shape) for name, tensor in results.items()]
