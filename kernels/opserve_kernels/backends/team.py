"""Threads that share one piece of work with the thread that asks."""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue


class _Turn:
    """One helper's part in a run. Whoever takes `claim` first decides whether it happens."""

    def __init__(self, work: Callable[[], None]) -> None:
        self.work: Callable[[], None] | None = work
        self.claim = threading.Lock()
        self.error: BaseException | None = None

    def take(self) -> None:
        if self.claim.acquire(blocking=False):
            try:
                if self.work is not None:
                    self.work()
            except BaseException as error:
                self.error = error
            finally:
                self.claim.release()

    def end(self) -> None:
        """Wait for the helper if it has begun, and call it off if it has not."""
        self.claim.acquire()
        self.work = None


def _help(turns: "SimpleQueue[_Turn]") -> None:
    while True:
        turns.get().take()


class Team:
    """Helpers sleep between runs, so they never spin against the front end for a core."""

    def __init__(self) -> None:
        self._forget_helpers()
        os.register_at_fork(after_in_child=self._forget_helpers)

    def _forget_helpers(self) -> None:
        self._turns: SimpleQueue[_Turn] = SimpleQueue()
        self._helpers = 0

    def run(self, threads: int, work: Callable[[], None]) -> None:
        """Call `work` on up to `threads` threads. Each call claims pieces until none is left."""
        if threads <= 1:
            work()
            return
        while self._helpers < threads - 1:
            self._helpers += 1
            threading.Thread(target=_help, args=(self._turns,), daemon=True).start()
        turns = [_Turn(work) for _ in range(threads - 1)]
        try:
            for turn in turns:
                self._turns.put(turn)
            work()
        finally:
            for turn in turns:
                turn.end()
        for turn in turns:
            if turn.error is not None:
                raise turn.error


TEAM = Team()
