"""Keep Python's garbage collector from repeatedly scanning a worker's executables.

A model's executable is thousands of objects. With a full cache of them, a collection takes a third
of a second, in which no other thread runs. They form no cycles, so they need no scan.
"""

import contextlib
import gc
import threading
from collections.abc import Iterator

_SMALL_STEPS = 64  # a shorter program compiles faster than a young-generation collection
_LONG_STEPS = 4096  # scanning a longer program's objects would delay other jobs
# A full collection finds frozen objects that have become garbage. It waits for an idle moment, but
# not beyond the second of these numbers of steps.
_STEPS_PER_FULL_SEARCH, _MOST_STEPS_SET_ASIDE = 1 << 15, 1 << 20


class Collector:
    def __init__(self) -> None:
        self._steps_set_aside = 0
        self._compiling = 0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def no_searches(self) -> Iterator[None]:
        """Turn off the collector. While compiling, reference counting frees nearly all garbage."""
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
        """Collect the garbage that compiling left, and freeze the objects that remain."""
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
