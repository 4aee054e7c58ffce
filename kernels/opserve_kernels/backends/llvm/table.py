"""Lay records out in memory, as native functions read them."""

import functools
import operator
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np

from opserve_kernels.backends.llvm.native import WORD, fields_of
from opserve_kernels.dtypes import address_of


@functools.cache
def _shape_of(kind: type) -> tuple[Callable[[Any], tuple[Any, ...]], list[int]]:
    """What reads a record's fields, and which of them hold addresses."""
    fields = fields_of(kind)
    nested = [number for number, field in enumerate(fields.values()) if field not in (int, bool)]
    return operator.attrgetter(*fields), nested


class Table:
    """A record and all that it refers to, in one block that lives as long as this object."""

    def __init__(self, root: object) -> None:
        words: list[Any] = []
        pointers: list[int] = []  # the words that refer to other records
        placed: dict[int, int] = {}  # each one's offset in bytes

        def place(value: Any) -> int:
            placed[id(value)] = start = len(words) * WORD
            for item in value if type(value) is list else (value,):
                if isinstance(item, int):
                    words.append(item)
                    continue
                read, nested = _shape_of(item.__class__)
                for number in nested:
                    pointers.append(len(words) + number)
                words.extend(read(item))
            return start

        place(root)
        for at in pointers:  # which grows meanwhile
            words[at] = placed.get(id(words[at])) or place(words[at])
        self._block = np.frombuffer(array("q", words), np.int64)
        self.address = address_of(self._block)
        self._block[pointers] += self.address
