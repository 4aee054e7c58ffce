"""A least-recently-used cache for entries that differ much in size, as graphs do."""

import functools
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Mapping
from threading import Lock
from typing import Any, Generic, TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

Parts = Mapping[Any, int]  # things that several entries may hold, each with its weight
_NO_PARTS: Parts = {}


class Cache(Generic[T]):
    """Drops the least recently used entries once their total weight exceeds its capacity."""

    def __init__(self, capacity: int) -> None:
        self._room = self._capacity = capacity
        self._entries: OrderedDict[Hashable, tuple[T, int, Parts]] = OrderedDict()
        self._holders: Counter[Hashable] = Counter()  # of each part
        self._lock = Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def put(self, key: Hashable, value: T, weight: int = 1, parts: Parts = _NO_PARTS) -> None:
        """A part counts once, however many entries hold it. An entry that is too heavy only with
        its parts is kept alone."""
        with self._lock:
            if key in self._entries:
                self._drop(key)
            if weight <= self._capacity:
                self._entries[key] = value, weight, parts
                self._room -= weight + sum(parts[p] for p in parts if p not in self._holders)
                self._holders.update(parts.keys())
            while self._room < 0 and len(self._entries) > 1:
                self._drop(next(iter(self._entries)))

    def discard(self, key: Hashable) -> None:
        with self._lock:
            if key in self._entries:
                self._drop(key)

    def drop_if(self, is_unwanted: Callable[[T], bool]) -> None:
        with self._lock:
            for key in [key for key, entry in self._entries.items() if is_unwanted(entry[0])]:
                self._drop(key)

    def _drop(self, key: Hashable) -> None:
        _, weight, parts = self._entries.pop(key)
        self._room += weight
        for part, its_weight in parts.items():
            self._holders[part] -= 1
            if not self._holders[part]:
                del self._holders[part]
                self._room += its_weight


def cached(
    capacity: int, weigh: Callable[[Any, Any], int]
) -> Callable[[Callable[[K], T]], Callable[[K], T]]:
    """As `functools.lru_cache`, but `weigh` gives the weight of each argument and its result."""

    def decorate(function: Callable[[K], T]) -> Callable[[K], T]:
        cache: Cache[T] = Cache(capacity)

        @functools.wraps(function)
        def look_up(key: K) -> T:
            if (value := cache.get(key)) is None:
                value = function(key)
                cache.put(key, value, weigh(key, value))
            return value

        return look_up

    return decorate
