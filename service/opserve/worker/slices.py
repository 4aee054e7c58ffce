"""The timer that ends a running job's time slice."""

import threading
import time
from collections.abc import Callable

import numpy as np

SLICE_SECONDS = 0.005
# A job that has the worker to itself still pauses this often, which shows that it is not stuck.
_LONGEST_SLICE_SECONDS = 0.25
_IDLE_TICKS = 100  # after which the thread sleeps until the next job


class SliceTimer:
    """Ends time slices. Its thread keeps ticking while jobs arrive, so no job has to wake it."""

    def __init__(self, is_other_work_waiting: Callable[[], bool]) -> None:
        self.pause = np.zeros(1, np.uint8)  # the running job watches this
        self._flag = self.pause.data
        self._is_other_work_waiting = is_other_work_waiting
        self._began: float | None = None
        self._last_began = 0.0
        self._is_asleep = False
        self._alarm = threading.Event()
        threading.Thread(target=self._tick_forever, daemon=True).start()

    def begin(self) -> None:
        self._flag[0] = 0
        self._began = self._last_began = time.perf_counter()
        if self._is_asleep:
            self._alarm.set()

    def end(self) -> float:
        """Returns the slice's seconds."""
        self._began = None
        return time.perf_counter() - self._last_began

    def _tick_forever(self) -> None:
        while True:
            time.sleep(SLICE_SECONDS)
            age = time.perf_counter() - self._last_began
            if self._began is None:
                if age > _IDLE_TICKS * SLICE_SECONDS:
                    self._sleep_until_needed()
            elif age > _LONGEST_SLICE_SECONDS or (
                age > SLICE_SECONDS / 5 and self._is_other_work_waiting()
            ):
                self._flag[0] = 1

    def _sleep_until_needed(self) -> None:
        self._alarm.clear()
        self._is_asleep = True
        if self._began is None:
            self._alarm.wait()
        self._is_asleep = False
