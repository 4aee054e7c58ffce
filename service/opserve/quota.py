"""Limits on what calls hold: bytes, buffers, or slots among the calls in progress."""

from collections import defaultdict


class Quota:
    """A shared limit. No one API key may take the last `kept_for_others`, so none is shut out."""

    def __init__(self, limit: int, kept_for_others: int) -> None:
        self.limit = limit
        self.used = 0
        self._key_limit = limit - kept_for_others
        self._used_by: defaultdict[str, int] = defaultdict(int)

    def room_for(self, owner: str) -> int:
        """What an owner may still take. With no keys the only owner is "", who may take it all."""
        room = self.limit - self.used
        return min(room, self._key_limit - self._used_by[owner]) if owner else room

    def add(self, owner: str, amount: int) -> None:
        """Count an amount against an owner. A negative amount releases it."""
        self.used += amount
        self._used_by[owner] += amount
