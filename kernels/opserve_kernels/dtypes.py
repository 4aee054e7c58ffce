"""Element types, and the dtype and shape that describe a tensor."""

import ctypes
import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

HostArray = NDArray[Any]
Shape = tuple[int, ...]

MAX_RANK = 16
HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
MASKS = ("uint8", "bool")
INDICES = ("int64", "int32")
NUMBERS = (*FLOATS, *INDICES)
EVERY_DTYPE = (*FLOATS, *MASKS, *INDICES)

NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name) for name in EVERY_DTYPE
}
DTYPE_NAMES = {dtype: name for name, dtype in NUMPY_DTYPES.items()}
ITEM_BYTES = {name: dtype.itemsize for name, dtype in NUMPY_DTYPES.items()}
SHORT_NAMES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


class Spec(NamedTuple):
    dtype: str
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


def spec_of(array: HostArray) -> Spec:
    return Spec(DTYPE_NAMES.get(array.dtype) or str(array.dtype), array.shape)


def address_of(array: HostArray) -> int:
    """`array.ctypes.data` in a fifth of the time. It is the first field in NumPy's C struct."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def working_dtype(dtype: str) -> str:
    """The type that values stored as `dtype` are computed in."""
    return "float32" if dtype in HALVES else "int32" if dtype in MASKS else dtype
