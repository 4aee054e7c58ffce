"""Read an ONNX file and its external data files into one protobuf message."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from opserve_client._errors import invalid
from opserve_client._files import refuse_lfs_pointer
from opserve_client.wire.message import quote

# Every tensor with external data has this key: protobuf's tag for field 1, a length, and the word.
_EXTERNAL_KEY = b"\x0a\x08location"
_MOST_BYTES = 2**31 - 1  # in one protobuf message


def read_onnx(path: Path) -> bytes:
    try:
        refuse_lfs_pointer(path)
        data = path.read_bytes()
        return _inlined(data, path.parent) if _EXTERNAL_KEY in data else data
    except ValueError as error:
        raise invalid(f"{path}: {error}") from None


def _inlined(data: bytes, folder: Path) -> bytes:
    try:
        import onnx
        from google.protobuf.message import DecodeError
    except ImportError:
        raise ValueError("its tensors are in other files; to send them, install onnx") from None
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        return data  # the service says what is wrong with it
    room = _MOST_BYTES - len(data)
    for tensor in _tensors_in(model.graph):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            place = {entry.key: entry.value for entry in tensor.external_data}
            tensor.raw_data = contents = _read_external(tensor.name, place, folder, room)
            room -= len(contents) + 16
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    inlined: bytes = model.SerializeToString()
    return inlined


def _tensors_in(graph: Any) -> Iterator[Any]:
    yield from graph.initializer
    for node in graph.node:
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def _read_external(name: str, place: dict[str, str], folder: Path, room: int) -> bytes:
    """Read a tensor's external data, whose path must be spelled inside the model's folder.

    Symbolic links are followed, unlike in onnx's own loader, because the Hugging Face cache keeps
    every file as a link to another folder.
    """
    location = PurePosixPath(place.get("location", "").replace("\\", "/"))
    if location.is_absolute() or ".." in location.parts or ":" in str(location):
        raise ValueError(
            f"{quote(name)}: expected its data in the model's folder, got {quote(str(location))}"
        )
    if not (folder / location).is_file():
        raise ValueError(f"{quote(name)}: its data is in {folder / location}, which is missing")
    with (folder / location).open("rb") as file:
        size, offset = os.fstat(file.fileno()).st_size, int(place.get("offset", 0))
        length = int(place.get("length", size - offset))
        if min(offset, length) < 0 or offset + length > size:
            raise ValueError(
                f"{quote(name)}: expected {length} bytes from {offset} in {location}, which has "
                f"{size}"
            )
        if length > room:
            raise ValueError("with its tensors it is over 2 GiB, the most that an ONNX file holds")
        file.seek(offset)
        return file.read(length)
