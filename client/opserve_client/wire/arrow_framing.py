"""Read just enough of Arrow's framing to learn what a body will cost before pyarrow decodes it.

Compressed buffers can expand thousands of times, batches can share their bytes, and pyarrow has no
cap on either. Field numbers are those of Arrow's Message.fbs and File.fbs.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

FILE_MAGIC = b"ARROW1"
CONTINUATION = b"\xff\xff\xff\xff"
END_OF_STREAM = CONTINUATION + bytes(4)
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3
# pyarrow's objects for a batch, measured against the bytes that describe it.
_BATCH_OVERHEAD, _METADATA_OVERHEAD = 1024, 24
_REREADS_PER_EXPANSION = 16  # reading a byte again takes no memory, so it counts for less


class Cost(NamedTuple):
    expanded: int  # the buffers' bytes
    working: int  # the memory that decoding takes beyond the body
    dictionary: int | None = None  # the id of the dictionary that the message holds, if it does
    is_delta: bool = False  # whether it adds to that dictionary, or replaces it


def _read(code: str, data: memoryview, position: int) -> int:
    if not 0 <= position <= len(data) - struct.calcsize(code):
        raise ValueError("it is cut short, or an offset in it is wrong")
    return int(struct.unpack_from(code, data, position)[0])


class _Table:
    """A FlatBuffers table, reached through the offset at `pointer`."""

    def __init__(self, data: memoryview, pointer: int = 0) -> None:
        self._data = data
        self._start = pointer + _read("<I", data, pointer)
        self._slots = self._start - _read("<i", data, self._start)

    def _field(self, number: int) -> int | None:
        slot = 4 + 2 * number
        if slot >= _read("<H", self._data, self._slots):
            return None
        offset = _read("<H", self._data, self._slots + slot)
        return self._start + offset if offset else None

    def number(self, field: int, code: str) -> int:
        position = self._field(field)
        return 0 if position is None else _read(code, self._data, position)

    def table(self, field: int) -> "_Table | None":
        position = self._field(field)
        return None if position is None else _Table(self._data, position)

    def structs(self, field: int, layout: str) -> Iterator[tuple[int, ...]]:
        position = self._field(field)
        if position is None:
            return iter(())
        start = position + _read("<I", self._data, position) + 4
        end = start + _read("<I", self._data, start - 4) * struct.calcsize(layout)
        if end > len(self._data):
            raise ValueError("a list in its metadata is cut short")
        return struct.iter_unpack(layout, self._data[start:end])


def metadata_span(body: memoryview, position: int) -> tuple[int, int]:
    """Where a message's metadata starts and ends. It is empty at the end of a stream."""
    length = _read("<i", body, position)
    if length == -1:  # writers before Arrow 0.15 omit this marker
        position, length = position + 4, _read("<i", body, position + 4)
    if not 0 <= length <= len(body) - position - 4:
        raise ValueError("it is cut short, or is not Arrow")
    return position + 4, position + 4 + length


def _message_cost(metadata: memoryview, contents: memoryview) -> Cost:
    message = _Table(metadata)
    kind, batch = message.number(1, "<B"), message.table(2)
    dictionary, is_delta = None, False
    if batch and kind == _DICTIONARY_BATCH:
        dictionary, is_delta = batch.number(0, "<q"), bool(batch.number(2, "<B"))
        batch = batch.table(1)
    working = _BATCH_OVERHEAD + _METADATA_OVERHEAD * len(metadata)
    if not batch or kind not in (_DICTIONARY_BATCH, _RECORD_BATCH):
        return Cost(0, working)
    is_compressed = batch.table(3) is not None
    if not is_compressed and b"experimental_compression" in bytes(metadata):
        raise ValueError("it uses the compression of Arrow before 1.0")
    expanded = 0
    for offset, length in batch.structs(2, "<qq"):
        if offset < 0 or not 0 <= length <= len(contents) - offset:
            raise ValueError("it is cut short, or a buffer lies outside it")
        # A compressed buffer begins with its expanded length, or -1 if it was left as it was.
        expanded += (
            max(length, _read("<q", contents, offset)) if is_compressed and length else length
        )
    return Cost(expanded, working + expanded * is_compressed, dictionary, is_delta)


def with_dictionaries(costs: Iterable[Cost]) -> Iterator[Cost]:
    """The cost including dictionaries, which pyarrow copies to extend and revalidates per batch."""
    sizes: dict[int, int] = {}
    total = 0
    for cost in costs:
        if cost.dictionary is None:
            yield cost._replace(expanded=cost.expanded + total // _REREADS_PER_EXPANSION)
            continue
        earlier = sizes.get(cost.dictionary, 0)
        copied = earlier if cost.is_delta else 0
        sizes[cost.dictionary] = copied + cost.expanded
        total += sizes[cost.dictionary] - earlier
        yield Cost(cost.expanded + copied, cost.working + copied)


def stream_costs(body: memoryview) -> Iterator[Cost]:
    position = 0
    while position < len(body):
        start, end = metadata_span(body, position)
        if start == end:
            if end < len(body):
                raise ValueError("more bytes follow the end of the stream")
            return
        length = _Table(body[start:end]).number(3, "<q")
        if not 0 <= length <= len(body) - end:
            raise ValueError("it is cut short")
        position = end + length
        yield _message_cost(body[start:end], body[end:position])


def file_costs(body: memoryview) -> Iterator[Cost]:
    footer_end = len(body) - len(FILE_MAGIC) - 4
    footer_length = _read("<i", body, footer_end)
    if body[-len(FILE_MAGIC) :] != FILE_MAGIC or not 0 < footer_length <= footer_end:
        raise ValueError("it is cut short")
    footer = _Table(body[footer_end - footer_length : footer_end])
    yield Cost(0, _METADATA_OVERHEAD * footer_length)
    for dictionaries_then_batches in (2, 3):
        for position, length, _ in footer.structs(dictionaries_then_batches, "<qi4xq"):
            start, end = metadata_span(body, position)
            if end != position + length:
                raise ValueError("its footer does not match its batches")
            yield _message_cost(body[start:end], body[end:])
