"""Cut long JSON into blocks that can each be parsed alone. Wrong JSON raises ValueError."""

import re
from collections.abc import Iterator

import numpy as np

BLOCK = 1 << 16
_STRING_BLOCK = 1 << 18
_LONGEST_ESCAPE = len(r"\u0000")
_SPACE = re.compile(rb"[ \t\r\n]{0,%d}" % BLOCK)
_WORD = re.compile(rb"[^ \t\r\n,\]}]{0,%d}" % BLOCK)
_MARKS = b'"[]{},'
_IS_MARK = bytes(byte in _MARKS for byte in range(256))
_DEPTH_STEP = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


def _without_escaped_quotes(text: bytes) -> bytes:
    """Text of the same length, in which every quote opens or closes a string."""
    return text.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in text else text


def without_strings(text: bytes) -> bytes:
    return b"".join(_without_escaped_quotes(text).split(b'"')[::2]) if b'"' in text else text


def _end_of_whole_items(text: bytes) -> int | None:
    """Find where the complete items in `text` end. It starts at an item of a list or object.

    That is at the closing bracket, or else at the comma after the last complete item.
    """
    text = _without_escaped_quotes(text[: max(map(text.rfind, _MARKS)) + 1])
    places = np.frombuffer(text.translate(_IS_MARK), np.bool_).nonzero()[0]
    marks = np.frombuffer(text, np.uint8)[places]
    is_outside_strings = ~np.logical_xor.accumulate(marks == ord('"'))
    depths = (_DEPTH_STEP[marks] * is_outside_strings).cumsum()
    if len(closings := places[depths < 0]):
        return int(closings[0])
    commas = places[(depths == 0) & is_outside_strings & (marks == ord(","))]
    return int(commas[-1]) if len(commas) else None


class Cursor:
    def __init__(self, text: memoryview, position: int) -> None:
        self.position = position
        self._text = text

    def peek(self) -> bytes:
        """Skip any spaces, and give the next character. It is empty at the end."""
        while (spaces := _SPACE.match(self._text, self.position)) and spaces[0]:
            self.position = spaces.end()
        return bytes(self._text[self.position : self.position + 1])

    def is_at(self, pattern: re.Pattern[bytes]) -> bool:
        return pattern.match(self._text, self.position) is not None

    def expect(self, *choices: bytes) -> bytes:
        if (character := self.peek()) not in choices:
            expected = " or ".join(repr(c.decode()) if c else "the end" for c in choices)
            raise ValueError(f"Expecting {expected} at byte {self.position}")
        self.position += len(character)
        return character

    def blocks(self, brackets: bytes) -> Iterator[bytes | None]:
        """Go through a list or object. A block is some whole items, between brackets of their own.
        None means that the next item is too long for a block, and the caller must read it."""
        opening, closing = brackets[:1], brackets[1:]
        self.expect(opening)
        if self.peek() == closing:
            yield brackets
            self.expect(closing)
            return
        while True:
            self.peek()
            text = bytes(self._text[self.position : self.position + BLOCK])
            end = _end_of_whole_items(text)
            if end == 0:
                raise ValueError(f"Expecting value at byte {self.position}")
            yield None if end is None else opening + text[:end] + closing
            self.position += end or 0
            if self.expect(b",", closing) == closing:
                return

    def commas_ahead(self) -> Iterator[int]:
        """Count the commas in each block of the remaining text."""
        for start in range(self.position, len(self._text), BLOCK):
            yield bytes(self._text[start : start + BLOCK]).count(b",")

    def word(self) -> bytes:
        """A number, or a word such as true."""
        match = _WORD.match(self._text, self.position)
        word = match[0] if match else b""
        self.position += len(word)
        return word

    def string(self) -> tuple[memoryview, bool]:
        """What lies between the quotes, and whether it has any escapes."""
        self.expect(b'"')
        start, has_escapes = self.position, False
        for block in string_blocks(self._text[start:]):
            end = _without_escaped_quotes(block).find(b'"')
            has_escapes |= block.find(b"\\", 0, len(block) if end < 0 else end) >= 0
            if end >= 0:
                self.position += end + 1
                return self._text[start : self.position - 1], has_escapes
            self.position += len(block)
        raise ValueError(f"Unterminated string starting at byte {start - 1}")


def string_blocks(text: memoryview) -> Iterator[bytes]:
    """A string's text in blocks, none of which ends inside an escape."""
    while block := bytes(text[:_STRING_BLOCK]):
        if len(block) < len(text):
            last_escape = _without_escaped_quotes(block).find(b"\\", -_LONGEST_ESCAPE)
            block = block if last_escape < 0 else block[:last_escape]
        yield block
        text = text[len(block) :]
