"""When to give up on a worker, and how long to wait before starting another."""

import math
import time

STUCK = "a job made no progress for a long time"
STABLE_SECONDS = 5
# Time limits are counted in the supervisor's timer ticks, one for each heartbeat that is due. So a
# supervisor that was itself suspended does not take its workers for hung.
SILENT_TICKS = 10
STARTING_TICKS = 240


class Backoff:
    def __init__(self) -> None:
        self.ready_since = math.inf
        self._failures = 0

    @property
    def is_crash_looping(self) -> bool:
        return self._failures > 3

    def after_death(self, *, was_useful: bool) -> float:
        """The seconds to wait before a restart: none if the worker did work or lived long."""
        lasted = time.monotonic() - self.ready_since > STABLE_SECONDS
        self.ready_since = math.inf
        self._failures = 0 if was_useful or lasted else min(self._failures + 1, 16)
        return min(30, 0.05 * 2.0**self._failures) if self._failures else 0
