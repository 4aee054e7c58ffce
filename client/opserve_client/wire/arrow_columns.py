"""Convert between Arrow columns and arrays whose first axis is the rows."""

import math
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from opserve_client.wire import arrow_encodings as encodings
from opserve_client.wire.arrow_encodings import Expansion, Picks
from opserve_client.wire.message import (
    DTYPE_NAMES,
    DTYPES,
    FLOATS,
    Array,
    Memory,
    Shape,
    WireError,
    bytes_of,
    check_shape,
    label,
    quote,
)

DTYPE_KEY = b"opserve.dtype"
_STORED = {
    pa.from_numpy_dtype(dtype): np.dtype(dtype)
    for dtype in (*"efd?bBhH", "i4", "u4", "i8", "u8")  # NumPy's codes for all of Arrow's numbers
}


class _Chunk(NamedTuple):
    leaves: Any  # a flat Arrow array
    shape: Shape  # of a row, as stored
    order: list[int]  # the stored axes, in the order that they are meant


def _is_number(kind: Any) -> bool:
    return kind in _STORED or pa.types.is_decimal(kind) or isinstance(kind, pa.Bool8Type)


def _is_list(kind: Any) -> bool:
    is_plain = pa.types.is_list(kind) or pa.types.is_large_list(kind)
    return bool(is_plain or pa.types.is_fixed_size_list(kind) or encodings.is_list_view(kind))


def _unnest(name: str, array: Any, expansion: Expansion) -> _Chunk:
    shape: list[int] = []
    order: list[int] = []
    picks: Picks = None
    while not _is_number(kind := array.type):
        if pa.types.is_null(kind) and not len(array if picks is None else picks):
            array, picks = pa.nulls(0, pa.float64()), None  # empty lists have no type to infer
            break
        sizes, permutation = None, None
        if isinstance(kind, pa.FixedShapeTensorType):
            sizes, permutation, array = list(kind.shape), kind.permutation, array.storage
        if not (_is_list(array.type) or encodings.is_indirect(kind) or pa.types.is_null(kind)):
            raise WireError(
                f"{name}: expected a column of numbers, lists of them or fixed-shape tensors, got "
                f"{quote(str(kind))}; to use only some columns, bind them as ?inputs.x=column"
            )
        if _has_missing_row(array, picks):
            raise WireError(f"{name}: expected a value in every row of the column, got a null")
        if encodings.is_indirect(kind):
            array, picks = encodings.follow(array, picks, expansion)
            continue
        array, picks, size = _open_lists(name, array, picks, expansion)
        sizes = [size] if sizes is None else sizes
        permutation = permutation or list(range(len(sizes)))
        if math.prod(sizes) != size or sorted(permutation) != list(range(len(sizes))):
            raise WireError(f"{name}: the tensor type's shape or permutation does not fit its data")
        order += [len(shape) + axis for axis in permutation]
        shape += sizes
        check_shape(name, shape)
    return _Chunk(encodings.plain_numbers(name, array, picks, expansion), tuple(shape), order)


def _has_missing_row(array: Any, picks: Picks) -> bool:
    """Whether a row is null. Nulls among a dictionary's values are checked later, as NaN may do."""
    if picks is not None and picks.null_count:
        return True
    if not array.null_count or encodings.is_indirect(array.type):
        return False
    return picks is None or pa.types.is_null(array.type) or array.is_null().take(picks).true_count


def _open_lists(
    name: str, array: Any, picks: Picks, expansion: Expansion
) -> tuple[Any, Picks, int]:
    """Unpack one level of lists: their values, the selection among those, and their length."""
    rows = slice(None) if picks is None else encodings.integers(picks)
    if pa.types.is_fixed_size_list(array.type):
        size = array.type.list_size
        values = array.values.slice(array.offset * size, len(array) * size)
        if isinstance(rows, slice):
            return values, None, size
        return values, encodings.spans(rows * size, size, expansion), size
    if not len(array if picks is None else picks):
        return array.values.slice(0, 0), None, 0
    offsets, is_view = encodings.integers(array.offsets), encodings.is_list_view(array.type)
    starts = offsets[rows]
    lengths = encodings.integers(array.sizes)[rows] if is_view else np.diff(offsets)[rows]
    size = int(lengths[0])
    if (uneven := lengths != size).any():
        raise _uneven(name, size, int(lengths[uneven.argmax()]))
    if picks is None and not is_view:
        return array.values.slice(int(starts[0]), len(array) * size), None, size
    return array.values, encodings.spans(starts, size, expansion), size


def _uneven(name: str, first: object, other: object) -> WireError:
    return WireError(f"{name}: expected lists of equal length, got {first} and {other}")


def _bits(buffer: Any, array: Any) -> Array:
    end = array.offset + len(array)
    bits = np.unpackbits(np.frombuffer(buffer, np.uint8), count=end, bitorder="little")
    return bits[array.offset :].view(np.bool_)


def _stored_values(leaves: Any, stored: np.dtype[Any], body: Array) -> Array:
    """The column's values, as a view of `body` where possible. That is writable if `body` is."""
    if not len(leaves):
        return np.empty(0, stored)
    buffer = leaves.buffers()[1]
    if stored == np.bool_:
        return _bits(buffer, leaves)
    start = buffer.address - body.ctypes.data
    source = body[start:] if 0 <= start <= body.size - buffer.size else buffer
    return np.frombuffer(source, stored, len(leaves), leaves.offset * stored.itemsize)


def _dtypes(name: str, field: Any, leaves: Any) -> tuple[np.dtype[Any], str]:
    """How the leaves are stored, and the dtype that they become."""
    stored = _STORED[leaves.type]
    marked = (field.metadata or {}).get(DTYPE_KEY)
    if marked == b"bfloat16" and stored == np.uint16:
        stored = DTYPES["bfloat16"]
    elif marked is not None and marked.decode(errors="replace") != DTYPE_NAMES.get(stored):
        got = f"{quote(marked.decode(errors='replace'))} on {stored}"
        raise WireError(f"{name}: expected opserve.dtype to be bfloat16, on uint16; got {got}")
    return stored, DTYPE_NAMES.get(stored, "int64")


def column_to_array(field: Any, column: Any, body: Array, expansion: Expansion) -> Array:
    """Convert a column, which must already have been validated."""
    name = label(field.name)
    arrays = [chunk for chunk in column.chunks if len(chunk)] or [pa.nulls(0, field.type)]
    chunks = [_unnest(name, array, expansion) for array in arrays]
    leaves, row_shape, order = chunks[0]
    if other := next((chunk for chunk in chunks if chunk.shape != row_shape), None):
        raise _uneven(name, list(row_shape), list(other.shape))
    check_shape(name, [len(column) * math.prod(filter(None, row_shape))])
    stored, dtype = _dtypes(name, field, leaves)
    axes = [0, *(axis + 1 for axis in order)]
    if len(chunks) == 1 and stored == DTYPES[dtype] != np.bool_ and not leaves.null_count:
        view = _stored_values(leaves, stored, body).reshape(len(column), *row_shape).transpose(axes)
        if view.flags.c_contiguous and view.flags.aligned:
            return view
    result = expansion.memory.empty(dtype, (len(column), *(row_shape[axis] for axis in order)))
    first_row = 0
    for array, chunk in zip(arrays, chunks, strict=True):
        shape = (len(array), *row_shape)
        values = _stored_values(chunk.leaves, stored, body)
        if stored == np.uint64 and values.max(initial=0) >= 2**63:
            raise WireError(f"{name}: expected integers that fit int64, got a larger one")
        rows = result[first_row : first_row + len(array)]
        rows[...] = values.reshape(shape).transpose(axes)
        if chunk.leaves.null_count:
            if dtype not in FLOATS:
                raise WireError(f"{name}: expected {dtype} values in the column, got a null")
            present = _bits(chunk.leaves.buffers()[0], chunk.leaves)
            np.copyto(
                rows, np.array(np.nan, rows.dtype), where=~present.reshape(shape).transpose(axes)
            )
        first_row += len(array)
    return result


def read_column(field: Any, column: Any) -> Array:
    """Convert a column that did not come in a request, and so has no size limit."""
    column.validate(full=True)
    return column_to_array(field, column, np.empty(0, np.uint8), Expansion(Memory()))


def array_to_column(name: str, array: Array, *, as_tensors: bool) -> tuple[Any, Any]:
    """A field and an Arrow array that shares `array`'s memory."""
    dtype = DTYPE_NAMES[array.dtype]
    element = pa.uint16() if dtype == "bfloat16" else pa.from_numpy_dtype(array.dtype)
    stored = np.packbits(array, bitorder="little") if dtype == "bool" else array
    column = pa.Array.from_buffers(element, array.size, [None, pa.py_buffer(bytes_of(stored))])

    def nest(values: Any, size: int, length: int) -> Any:
        return pa.Array.from_buffers(pa.list_(values.type, size), length, [None], children=[values])

    if as_tensors:
        storage = nest(column, math.prod(array.shape[1:]), len(array))
        kind = pa.fixed_shape_tensor(element, array.shape[1:])
        column = pa.ExtensionArray.from_storage(kind, storage)
    else:
        for axis in reversed(range(1, array.ndim)):
            column = nest(column, array.shape[axis], math.prod(array.shape[:axis]))
    metadata = {DTYPE_KEY: dtype} if dtype == "bfloat16" else None
    return pa.field(name, column.type, metadata=metadata), column
