"""Write a message as Arrow IPC, handing over the tensors' own memory."""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from opserve_client.wire.arrow_columns import array_to_column
from opserve_client.wire.arrow_decode import WHOLE_KEY
from opserve_client.wire.arrow_framing import END_OF_STREAM, metadata_span
from opserve_client.wire.json_codec import small_tensor
from opserve_client.wire.message import (
    Array,
    Body,
    Layout,
    Shape,
    Tensor,
    WireError,
    bytes_of,
    label,
)

ROWS_KEY = b"opserve.info"
_MAX_KNOWN, MAX_KNOWN_COLUMNS = 512, 64

# The encoded schema and batch metadata, cached by the tensors' names, dtypes and shapes.
_known: dict[Hashable, tuple[Any, bytes]] = {}


class _Pieces(list[bytes | memoryview]):
    """A file that keeps what pyarrow writes, uncopied."""

    closed = False

    def write(self, piece: Any) -> None:
        self.append(piece if isinstance(piece, bytes) else memoryview(piece).cast("B"))


def check_fits(shapes: Mapping[str, Shape], layout: Layout) -> None:
    """Raise WireError unless tensors of these shapes can be written in this layout."""
    if layout != "whole" and (len({s[:1] for s in shapes.values()}) > 1 or () in shapes.values()):
        got = ", ".join(f"{label(name)} {list(shape)}" for name, shape in shapes.items())
        raise WireError(
            f"outputs: expected them to share a first axis, to be sent as rows, got {got}; "
            "use the whole layout, or ask for JSON"
        )
    for name, shape in shapes.items():
        cell = shape if layout == "whole" else shape[1:]
        if math.prod(cell) >= 2**31 or (layout == "rows of lists" and max((0, *cell)) >= 2**31):
            raise WireError(
                f"{label(name)}: expected under 2³¹ elements in an Arrow tensor, got the shape "
                f"{list(shape)}; use JSON"
            )


def encode(
    tensors: Mapping[str, Tensor],
    fields: Mapping[str, Any],
    key: str,
    layout: Layout = "whole",
    *,
    as_file: bool = False,
) -> Body:
    """Arrays must be contiguous, pass `check_fits`, and not change until the body has been read."""
    arrays = {name: t for name, t in tensors.items() if isinstance(t, np.ndarray)}
    if len(arrays) < len(tensors):
        rest = {n: small_tensor(t) for n, t in tensors.items() if not isinstance(t, np.ndarray)}
        fields = {**fields, key: rest}
    if layout == "whole" and not as_file and is_plain(arrays):
        return whole_stream(whole_head(arrays, fields), map(bytes_of, arrays.values()))
    metadata = {WHOLE_KEY if layout == "whole" else ROWS_KEY: orjson.dumps(fields)}
    pieces = _write(_batch(arrays, layout).replace_schema_metadata(metadata), as_file=as_file)
    return Body(sum(map(len, pieces)), pieces)


def _batch(arrays: Mapping[str, Array], layout: Layout) -> Any:
    converted = [
        array_to_column(name, array[np.newaxis], as_tensors=True)
        if layout == "whole"
        else array_to_column(name, array, as_tensors=layout == "rows of tensors" and array.ndim > 1)
        for name, array in arrays.items()
    ]
    schema = pa.schema([field for field, _ in converted])
    return pa.RecordBatch.from_arrays([column for _, column in converted], schema=schema)


def _write(batch: Any, *, as_file: bool) -> list[bytes | memoryview]:
    pieces = _Pieces()
    with (pa.ipc.new_file if as_file else pa.ipc.new_stream)(pieces, batch.schema) as writer:
        writer.write_batch(batch)
    return [piece for piece in pieces if len(piece)]


def is_plain(arrays: Mapping[str, Array]) -> bool:
    """Whether `whole_head` works for these tensors. It cannot for bools, which Arrow packs."""
    is_few = 0 < len(arrays) <= MAX_KNOWN_COLUMNS
    return is_few and all(array.dtype != np.bool_ for array in arrays.values())


def whole_head(arrays: Mapping[str, Array], fields: Mapping[str, Any]) -> bytes:
    """All that comes before the data in a stream of the whole layout."""
    key = tuple([(name, array.dtype, array.shape) for name, array in arrays.items()])
    known = _known.get(key)
    if known is None:
        batch = _batch(arrays, "whole")
        data_length = sum(array.nbytes + -array.nbytes % 8 for array in arrays.values())
        room = pa.ipc.get_record_batch_size(batch) - data_length + batch.schema.serialize().size
        start = memoryview(b"".join(piece[:room] for piece in _write(batch, as_file=False)))
        _, schema_end = metadata_span(start, 0)
        known = batch.schema, bytes(start[schema_end : metadata_span(start, schema_end)[1]])
        if len(_known) >= _MAX_KNOWN:
            _known.clear()
        _known[key] = known
    schema, batch_header = known
    described: bytes = (
        schema.with_metadata({WHOLE_KEY: orjson.dumps(fields)}).serialize().to_pybytes()
    )
    return described + batch_header


def whole_stream(head: bytes, buffers: Iterable[memoryview]) -> Body:
    """A batch's data is its buffers in order, each padded to 8 bytes."""
    pieces: list[bytes | memoryview] = [head]
    for buffer in buffers:
        pieces.append(buffer)
        if padding := -len(buffer) % 8:
            pieces.append(bytes(padding))
    pieces.append(END_OF_STREAM)
    return Body(sum(map(len, pieces)), pieces)
