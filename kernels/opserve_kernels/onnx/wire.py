"""Parse an ONNX file, after checking that it will not expand to gigabytes in memory.

Two bytes of protobuf can stand for a message that takes over a hundred in memory. So the fields are
counted first, by a walk that skips over text and tensors' values.
"""

import functools
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from opserve_kernels.errors import OpError
from opserve_kernels.onnx.limits import MAX_DEPTH, MAX_FIELDS, MAX_NODES

Proto = Any  # a message of the onnx package

_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_NODES = onnx.GraphProto.DESCRIPTOR.fields_by_name["node"]
_DAMAGED = "expected an ONNX file, got bytes that are damaged, cut short or of another format"


@functools.cache
def _growing_fields(message: Any) -> dict[int, Any]:
    """The fields that may be far larger in memory: messages, and lists of 64-bit integers."""
    return {
        field.number: field
        for field in message.fields
        if field.type in (field.TYPE_MESSAGE, field.TYPE_INT64, field.TYPE_UINT64)
    }


class _Walk:
    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._fields = 0
        self._nodes = 0

    def _varint(self, at: int) -> tuple[int, int]:
        value = 0
        for shift in range(0, 70, 7):
            byte, at = self._data[at], at + 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value, at
        raise OpError(_DAMAGED)

    def message(self, kind: Any, at: int, end: int, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise OpError(f"expected messages that nest at most {MAX_DEPTH} deep, got more")
        data, growing = self._data, _growing_fields(kind)
        while at < end:
            tag, at = (data[at], at + 1) if data[at] < 0x80 else self._varint(at)
            if tag & 7 in _FIXED_BYTES:
                at += _FIXED_BYTES[tag & 7]
            elif tag & 7 in (_VARINT, _SIZED):
                size, at = (data[at], at + 1) if data[at] < 0x80 else self._varint(at)
                if tag & 7 == _SIZED:
                    if (field := growing.get(tag >> 3)) and at + size <= end:
                        self._enter(field, at, at + size, depth)
                    at += size
            else:
                raise OpError(_DAMAGED)
            self._fields += 1
            if self._fields > MAX_FIELDS:
                raise OpError(f"expected a file of at most {MAX_FIELDS} protobuf fields, got more")
        if at > end:
            raise OpError(_DAMAGED)

    def _enter(self, field: Any, at: int, end: int, depth: int) -> None:
        self._nodes += field is _NODES
        if self._nodes > MAX_NODES:
            raise OpError(f"expected at most {MAX_NODES} nodes, got more")
        if field.message_type:
            self.message(field.message_type, at, end, depth + 1)
        else:
            self._fields += (end - at) // 8  # eight packed bytes may take 64, as a message does


def parse_untrusted(data: bytes | memoryview) -> Proto:
    view = memoryview(data).cast("B")
    try:
        _Walk(view).message(onnx.ModelProto.DESCRIPTOR, 0, len(view), 0)
    except IndexError:
        raise OpError(_DAMAGED) from None
    return parse(view)


def parse(data: bytes | memoryview) -> Proto:
    """Unlike `onnx.load`, this opens no file."""
    model = onnx.ModelProto()
    try:
        model.ParseFromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise OpError(_DAMAGED) from None
    if not model.HasField("graph"):
        raise OpError("expected an ONNX model with a graph, got none")
    return model
