"""Detect clients that send or read too slowly."""

from collections.abc import Hashable
from typing import NamedTuple


class Wait(NamedTuple):
    """What a connection is waiting for from its client."""

    subject: Hashable  # the timeout restarts when this changes
    moved: int = 0  # a running count of the bytes that have been sent or read
    needed: float = 1  # the timeout also restarts after this many more bytes


class Pace:
    def __init__(self) -> None:
        self._last_progress: Wait | None = None
        self._looks = 0

    def looks_without_progress(self, wait: Wait | None) -> int:
        """Count the checks in a row with too little progress. Pass None if nothing is awaited."""
        last = self._last_progress
        if wait and last and wait.subject == last.subject and wait.moved - last.moved < wait.needed:
            self._looks += 1
        else:
            self._last_progress, self._looks = wait, 0
        return self._looks
