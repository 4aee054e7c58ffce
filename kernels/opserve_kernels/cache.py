"""A least-recently-used cache for entries that differ much in size, as graphs do."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from threading import Lock
from typing import Generic, TypeVar

T = TypeVar("T")


class Cache(Generic[T]):
    """Drops the least recently used entries once their total weight exceeds its capacity."""

    def __init__(self, capacity: int) -> None:
        self._room = self._capacity = capacity
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._lock = Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def put(self, key: Hashable, value: T, weight: int = 1) -> None:
        with self._lock:
            if replaced := self._entries.pop(key, None):
                self._room += replaced[1]
            if weight <= self._capacity:
                self._entries[key] = value, weight
                self._room -= weight
            while self._room < 0:
                self._room += self._entries.popitem(last=False)[1][1]

    def drop_if(self, is_unwanted: Callable[[T], bool]) -> None:
        with self._lock:
            for key in [key for key, (value, _) in self._entries.items() if is_unwanted(value)]:
                self._room += self._entries.pop(key)[1]
