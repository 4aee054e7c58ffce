"""Names, dtypes, shapes and tensors as a file writes them."""

import numpy as np
from onnx import AttributeProto, TensorProto

from opserve_kernels.dtypes import FLOATS, HALVES, MAX_RANK, NUMPY_DTYPES, HostArray, Spec
from opserve_kernels.errors import OpError, quote
from opserve_kernels.ir.tensor import check_indexable
from opserve_kernels.onnx.limits import MAX_NAME
from opserve_kernels.onnx.wire import Proto

DeclaredShape = tuple[int | str, ...]
UNNAMED = "?"  # a free size that is tied to no other
# What converters write for such a size.
_PLACEHOLDERS = ("", "*", "-1", "dynamic", "none", "null", "unk", "unknown")

_OUR_NAMES = {"float": "float32", "double": "float64"}
_DTYPES = {number: name.lower() for name, number in TensorProto.DataType.items()}
_LISTS = {"float32": "float_data", "float64": "double_data", "int64": "int64_data"}


def our_dtype(name: str) -> str:
    return _OUR_NAMES.get(name, name)


def dtype_of(number: int) -> str:
    """The dtype for an ONNX type code. It may be one that opserve does not support."""
    return our_dtype(_DTYPES.get(number, f"number {number}"))


def checked_name(name: str | bytes) -> str:
    """Check a name from the file. protobuf gives bytes for text that is not UTF-8."""
    if not isinstance(name, str) or len(name) > MAX_NAME:
        raise OpError(f"expected UTF-8 names of at most {MAX_NAME} characters, got {quote(name)}")
    return name


def spec_of_tensor(name: str, tensor: Proto) -> Spec:
    shape = tuple(tensor.dims[: MAX_RANK + 1])
    if min(shape, default=0) < 0:
        raise OpError(f"{quote(name)}: expected no negative size, got {list(shape)}")
    check_indexable(quote(name), shape)
    if tensor.data_location or tensor.external_data:
        raise OpError(
            f"{quote(name)}: expected its values in the file, got external data, which is never "
            "opened. Save the model as one file."
        )
    return Spec(dtype_of(tensor.data_type), shape)


def is_weight(spec: Spec, *, is_initializer: bool) -> bool:
    return spec.dtype in FLOATS and (bool(spec.shape) if is_initializer else spec.size > 1)


def values_of(name: str, tensor: Proto, spec: Spec) -> HostArray:
    """A read-only array. The dtype is one of ours."""
    dtype, listed = NUMPY_DTYPES[spec.dtype], getattr(tensor, _LISTS.get(spec.dtype, "int32_data"))
    raw = tensor.raw_data
    nbytes = len(raw) or len(listed) * dtype.itemsize
    if nbytes != spec.nbytes:
        raise OpError(
            f"{quote(name)}: expected {spec.nbytes} bytes for {spec.dtype} {list(spec.shape)}, "
            f"got {nbytes}"
        )
    values: HostArray
    if raw and spec.dtype == "bool":
        values = np.frombuffer(raw, np.uint8) != 0
    elif raw:
        values = np.frombuffer(raw, dtype)
    elif spec.dtype in HALVES:  # the list has their bits
        values = np.array(listed, np.int32).astype(np.uint16).view(dtype)
    else:
        values = np.array(listed, dtype if spec.dtype in _LISTS else np.int32).astype(dtype)
    values.flags.writeable = False
    return values.reshape(spec.shape)


def _free_size(name: str) -> str:
    return UNNAMED if name.lower() in _PLACEHOLDERS else name


def declared_type(port: Proto) -> tuple[str, DeclaredShape | None]:
    """The dtype of a graph's input or output, and its shape if the file gives one."""
    kind = port.type.WhichOneof("value") or "tensor_type"
    if kind != "tensor_type":
        return kind.removesuffix("_type"), None
    tensor = port.type.tensor_type
    if not tensor.HasField("shape"):
        return dtype_of(tensor.elem_type), None
    if (rank := len(tensor.shape.dim)) > MAX_RANK:
        raise OpError(f"{quote(port.name)}: expected a rank of at most {MAX_RANK}, got {rank}")
    return dtype_of(tensor.elem_type), tuple(
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else _free_size(checked_name(size.dim_param))
        for size in tensor.shape.dim
    )


def constant_tensor(node: Proto) -> Proto:
    """The value of a Constant node, whichever attribute has it."""
    if len(node.attribute) != 1 or len(node.output) != 1 or node.input:
        raise OpError(f"node {quote(node.name)} (Constant): expected one value and one output")
    given = node.attribute[0]
    match given.name, given.type:
        case "value", AttributeProto.TENSOR:
            return given.t
        case "value_float", AttributeProto.FLOAT:
            return TensorProto(data_type=TensorProto.FLOAT, float_data=[given.f])
        case "value_int", AttributeProto.INT:
            return TensorProto(data_type=TensorProto.INT64, int64_data=[given.i])
        case "value_floats", AttributeProto.FLOATS:
            floats = given.floats
            return TensorProto(data_type=TensorProto.FLOAT, dims=[len(floats)], float_data=floats)
        case "value_ints", AttributeProto.INTS:
            ints = given.ints
            return TensorProto(data_type=TensorProto.INT64, dims=[len(ints)], int64_data=ints)
        case "value_string" | "value_strings", _:
            return TensorProto(data_type=TensorProto.STRING)
    raise OpError(
        f"node {quote(node.name)} (Constant): expected a dense value of the type that its name "
        f"says, got {quote(given.name)}"
    )
