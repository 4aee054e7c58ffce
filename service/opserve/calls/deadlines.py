"""A cheaper `asyncio.timeout`, whose timer would cost a twentieth of a small call.

One periodic check looks at all calls, and starts a timer only for those still running.
"""

import asyncio

from opserve.problems import ProblemError

LOOK_SECONDS = 0.1


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._timer: asyncio.TimerHandle | None = None
        self._has_expired = False

    async def __aenter__(self) -> None:
        if (task := asyncio.current_task()) is None:
            raise RuntimeError("a deadline needs a task to cancel")
        self._task = task
        self._end = task.get_loop().time() + self._seconds
        if self._seconds <= LOOK_SECONDS:
            self.start_timer()
        else:
            _UNTIMED.watch(self)

    def start_timer(self) -> None:
        self._timer = self._task.get_loop().call_at(self._end, self._expire)

    def _expire(self) -> None:
        self._has_expired = True
        self._task.cancel()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._timer is None:
            _UNTIMED.discard(self)
            return
        self._timer.cancel()
        if self._has_expired and not self._task.uncancel() and kind is asyncio.CancelledError:
            detail = f"timeout: there was no result within {self._seconds:g} s"
            raise ProblemError("deadline_exceeded", detail) from None


class _Untimed(set[Deadline]):
    _is_look_due = False

    def watch(self, deadline: Deadline) -> None:
        self.add(deadline)
        if not self._is_look_due:
            self._is_look_due = True
            asyncio.get_running_loop().call_later(LOOK_SECONDS, self._look)

    def _look(self) -> None:
        self._is_look_due = False
        while self:
            self.pop().start_timer()


_UNTIMED = _Untimed()
