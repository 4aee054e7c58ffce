"""Parse JSON that may be gigabytes long, without copying its base64 or overrunning a limit.

No other thread runs while Python's parser does, so a long body is given to it a block at a time.
"""

import codecs
import json
import math
import re
from collections.abc import Collection, Iterator
from itertools import accumulate
from typing import Any

from opserve_client.wire import lists
from opserve_client.wire.json_cursor import BLOCK, Cursor, string_blocks, without_strings
from opserve_client.wire.message import (
    MAX_RANK,
    MAX_TENSORS,
    BareList,
    Memory,
    Shape,
    WireError,
    check_tensor_count,
    label,
    quote,
)

MAX_MEMBERS = 2 * MAX_TENSORS  # of one object
MAX_STRING_BYTES = 1 << 24  # unless it is a tensor's data
_MAX_DEPTH = 2 * MAX_RANK  # of lists and objects that are each longer than a block
_UNCOUNTED_BYTES = 1 << 10  # shorter text takes less memory than its request does anyway
# What Python's objects cost for each of these characters, beyond the text itself.
_OBJECT_BYTES = {b",": 56, b":": 64, b"[": 96, b"{": 256}
# JavaScript's JSON.stringify writes a Float32Array as {"0": ..., "1": ...}.
_TYPED_ARRAY = re.compile(rb'\{\s{0,64}"0"')

Path = tuple[str | int, ...]  # the keys and indices that lead to a value


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) != len(pairs):
        for key, value in pairs:
            if members[key] != value:
                raise WireError(f"{quote(key)}: expected one value, got two that differ")
    return members


# The bare words NaN and Infinity become strings, so a float that is infinite has overflowed.
_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_constant=str, strict=False)


def _reserve_for_parsing(text: bytes, memory: Memory) -> tuple[int, int]:
    """Reserve the memory that parsing will take. Returns roughly how many values there are, and
    how many of them are lists or objects."""
    marks = without_strings(text)
    counts = {character: marks.count(character) for character in _OBJECT_BYTES}
    memory.reserve(3 * len(text) + sum(_OBJECT_BYTES[c] * n for c, n in counts.items()))
    containers = counts[b"["] + counts[b"{"]
    return counts[b","] + containers, containers


def _values_in_list(shape: Shape) -> int:
    """What `_reserve_for_parsing` counts in a nested list of this shape."""
    empty_lists = lists.list_items(shape) if 0 in shape else 0
    return empty_lists + sum(math.prod(shape[: depth + 1]) for depth in range(len(shape)))


class _LongBody:
    """Parses a long body in blocks, and flattens tensors' nested lists as it reads them.

    Millions of small lists would make each garbage collection pause every thread.
    """

    def __init__(
        self,
        body: memoryview,
        memory: Memory,
        subject: str,
        key: str,
        texts: Collection[str],
        most_containers: float,
    ) -> None:
        has_mark = bytes(body[: len(codecs.BOM_UTF8)]) == codecs.BOM_UTF8
        self._cursor = Cursor(body, len(codecs.BOM_UTF8) if has_mark else 0)
        self._memory = memory
        self._subject = subject
        self._key = key
        self._texts = texts
        self._most_containers = most_containers
        self._list_items = self._field_values = self._containers = 0
        self._has_counted_commas = False

    def read(self) -> Any:
        document = self._value(())
        self._cursor.expect(b"")
        return document

    def _value(self, path: Path) -> Any:
        if len(path) > _MAX_DEPTH:
            raise RecursionError
        has_numbers = len(path) > 1 and path[0] == self._key and path[1] not in self._texts
        is_tensor, is_data = has_numbers and len(path) == 2, has_numbers and path[2:] == ("data",)
        match self._cursor.peek():
            case b"[" if is_tensor or is_data:
                return self._numbers(self._tensor_name(path[1]), path, 0)
            case b"[":
                return self._list(path)
            case b"{" if (is_tensor or is_data) and self._cursor.is_at(_TYPED_ARRAY):
                name = self._tensor_name(path[1])
                return lists.concatenate(name, self._blocks_of_typed_array(name))
            case b"{":
                return self._object(path)
            case b'"':
                return self._base64() if is_data else self._string(path)
        start = self._cursor.position
        return self._parse(self._cursor.word(), start)

    def _parse(self, text: bytes, start: int) -> Any:
        """Parse a piece of text that begins at offset `start` of the body."""
        try:
            return _DECODER.decode(text.decode())
        except json.JSONDecodeError as error:
            position = start + len(error.doc[: error.pos].encode())
            raise ValueError(f"{error.msg.removesuffix(' at')} at byte {position}") from None
        except UnicodeDecodeError as error:
            raise ValueError(f"{error.reason} at byte {start + error.start}") from None

    def _parse_block(self, block: bytes) -> tuple[Any, int]:
        """Parse a block, and return its items and roughly how many values they hold."""
        values, containers = _reserve_for_parsing(block, self._memory)
        self._containers += containers
        if self._containers > self._most_containers:
            raise self._too_large((), f"{self._most_containers} lists and objects")
        return self._parse(block, self._cursor.position - 1), values

    def _too_large(self, path: Path, expected: str) -> WireError:
        subject = label(".".join(map(str, path[:4]))) if path else self._subject
        return WireError(f"{subject}: expected at most {expected}, got more", "too_large")

    def _fields(self, block: bytes, path: Path, first_index: int) -> Any:
        """The items of a block that is not part of a tensor's list."""
        items, values = self._parse_block(block)
        if path == (self._key,):
            values -= self._flatten_tensors(items, first_index)
        self._field_values += values
        if self._field_values > (most := self._memory.max_field_values):
            raise self._too_large((), f"{most} JSON values apart from tensors' numbers")
        return items

    def _flatten_tensors(self, tensors: Any, first_index: int) -> int:
        """Flatten the lists of a block of whole tensors in place, and count the values in them."""
        values, is_named = 0, isinstance(tensors, dict)
        for slot in tensors if is_named else range(len(tensors)):
            if slot in self._texts:
                continue
            name = self._tensor_name(slot if is_named else first_index + slot)
            has_data = isinstance(tensors[slot], dict) and "data" in tensors[slot]
            holder, member = (tensors[slot], "data") if has_data else (tensors, slot)
            if isinstance(holder[member], list):
                holder[member] = lists.concatenate(name, [self._rows(name, holder[member], 0)])
                values += _values_in_list(holder[member].shape)
        return values

    def _list(self, path: Path) -> list[Any]:
        items: list[Any] = []
        for block in self._cursor.blocks(b"[]"):
            if block is None:
                items.append(self._value((*path, len(items))))
            else:
                items += self._fields(block, path, len(items))
            if path == (self._key,):
                check_tensor_count(self._key, len(items))
        return items

    def _object(self, path: Path) -> dict[str, Any]:
        pairs: list[tuple[str, Any]] = []
        for block in self._cursor.blocks(b"{}"):
            if block is None:
                key = self._string(path)
                self._cursor.expect(b":")
                pairs.append((key, self._value((*path, key))))
            else:
                pairs += self._fields(block, path, 0).items()
            if len(pairs) > MAX_MEMBERS:
                is_tensors = path == (self._key,)
                most = f"{MAX_TENSORS} tensors" if is_tensors else f"{MAX_MEMBERS} members"
                raise self._too_large(path, most)
        return _unique_keys(pairs)

    def _string(self, path: Path) -> str:
        text, _ = self._cursor.string()
        if len(text) > MAX_STRING_BYTES:
            raise self._too_large(path, f"{MAX_STRING_BYTES} bytes in a string")
        self._memory.reserve(4 * len(text))  # one wide character makes Python use 4 bytes for each
        string: str = self._parse(b'"%s"' % text, self._cursor.position - len(text) - 2)
        return string

    def _base64(self) -> str | memoryview:
        text, has_escapes = self._cursor.string()
        start = self._cursor.position - len(text) - 2
        if len(text) < BLOCK // 2:  # it may be a word such as "NaN", beside many spaces
            short: str = self._parse(b'"%s"' % text, start)
            return short
        if not has_escapes:
            return text
        self._memory.reserve(len(text))
        unescaped = bytearray()
        for block in string_blocks(text):
            unescaped += self._parse(b'"%s"' % block, start).encode(errors="replace")
            start += len(block)
        return memoryview(unescaped)

    def _tensor_name(self, name: str | int) -> str:
        return label(name) if isinstance(name, str) else f"{self._key}.{name}"

    def _rows(self, name: str, rows: list[Any], depth: int) -> BareList:
        numbers = lists.flatten(name, rows, depth)
        self._list_items += lists.list_items(numbers.shape)
        self._memory.check_list_items(name, self._list_items)
        return numbers

    def _numbers(self, name: str, path: Path, depth: int) -> BareList:
        if depth >= MAX_RANK:
            raise WireError(f"{name}: expected a rank of at most {MAX_RANK}, got more")
        if not self._has_counted_commas:  # this refuses far too long a list without parsing it
            self._has_counted_commas = True
            for commas in accumulate(self._cursor.commas_ahead()):
                self._memory.check_list_items(name, commas - self._memory.max_field_values)
        return lists.concatenate(name, self._blocks_of_rows(name, path, depth))

    def _blocks_of_rows(self, name: str, path: Path, depth: int) -> Iterator[BareList]:
        for block in self._cursor.blocks(b"[]"):
            if block is not None:
                yield self._rows(name, self._parse_block(block)[0], depth)
            elif self._cursor.peek() == b"[":
                row = self._numbers(name, path, depth + 1)
                yield BareList(row.values, (1, *row.shape))
            else:
                yield self._rows(name, [self._value((*path, 0))], depth)

    def _blocks_of_typed_array(self, name: str) -> Iterator[BareList]:
        length = 0
        for block in self._cursor.blocks(b"{}"):
            members = self._parse_block(block)[0] if block else {}
            if not block or list(members) != list(map(str, range(length, length + len(members)))):
                raise WireError(f'{name}: expected numbers under the keys "0", "1" and so on')
            length += len(members)
            yield self._rows(name, list(members.values()), 0)


def without_spaces(text: memoryview, memory: Memory) -> memoryview:
    """Base64 with its line breaks taken out, a block at a time."""
    memory.reserve(len(text))
    digits = bytearray()
    for start in range(0, len(text), BLOCK):
        digits += bytes(text[start : start + BLOCK]).translate(None, b" \t\r\n")
    return memoryview(digits)


def parse_object(
    body: memoryview,
    memory: Memory,
    subject: str = "body",
    key: str = "inputs",
    texts: Collection[str] = (),
    most_containers: float = math.inf,
) -> dict[str, Any]:
    """`key` is the member that holds the tensors. In a long body, their lists may come back as
    BareLists, and their base64 as views of `body`. Those named in `texts` are left as they are."""
    try:
        if len(body) > BLOCK:
            document = _LongBody(body, memory, subject, key, texts, most_containers).read()
        else:
            if len(body) > _UNCOUNTED_BYTES:
                _reserve_for_parsing(bytes(body), memory)
            document = _DECODER.decode(str(body, "utf-8-sig"))
    except WireError:
        raise
    except (ValueError, RecursionError) as error:
        cause = "nesting that is too deep" if isinstance(error, RecursionError) else error
        got = f"something else: {cause}" if len(body) else "nothing"
        raise WireError(f"{subject}: expected JSON in UTF-8, got {got}", "malformed_body") from None
    if not isinstance(document, dict):
        got = "a list" if isinstance(document, list) else quote(document)
        raise WireError(f'{subject}: expected an object such as {{"inputs": {{...}}}}, got {got}')
    return document
