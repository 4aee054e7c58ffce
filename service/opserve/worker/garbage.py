"""Keep Python's garbage collector from searching a worker's executables over and over.

A model's executable is thousands of objects. With a full cache of them, a search takes a third of a
second, in which no other thread runs. They form no cycles, so they need no search.
"""

import contextlib
import gc
import threading
from collections.abc import Iterator

_SMALL_STEPS = 64  # a shorter program is compiled sooner than the newest objects are searched
_LONG_STEPS = 4096  # searching a longer program's objects would hold up other jobs
# A full search finds anything that was set aside and has become garbage. It waits for an idle
# moment, but not beyond the second of these numbers of steps.
_STEPS_PER_FULL_SEARCH, _MOST_STEPS_SET_ASIDE = 1 << 15, 1 << 20


class Collector:
    def __init__(self) -> None:
        self._steps_set_aside = 0
        self._compiling = 0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def no_searches(self) -> Iterator[None]:
        """While compiling, nearly every new object is kept, or freed by reference counting."""
        with self._lock:
            self._compiling += 1
            gc.disable()
        try:
            yield
        finally:
            with self._lock:
                self._compiling -= 1
                if not self._compiling:
                    gc.enable()

    def after_compiling(self, steps: int) -> None:
        """Free the garbage that compiling left, and set aside all that remains."""
        if steps < _SMALL_STEPS:
            return
        self._steps_set_aside += steps
        if self._steps_set_aside > _MOST_STEPS_SET_ASIDE:
            self.search_if_due()
        elif steps < _LONG_STEPS and self._compiling == 1:
            gc.collect()
        gc.freeze()

    def search_if_due(self) -> None:
        if self._steps_set_aside > _STEPS_PER_FULL_SEARCH:
            self._steps_set_aside = 0
            gc.unfreeze()
            gc.collect()
            gc.freeze()
