"""The memory that a worker's jobs hold between beginning and ending, paused ones included."""

from concurrent.futures import Future

from opserve.worker.fibers import Steps


class MemoryBudget:
    """Limits the memory of all running and paused jobs together to that of one largest job.

    Small jobs may use a quarter more, so that they can overtake a large one. The others wait for
    room, in order of arrival.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._held = 0
        self._waiting: dict[Future[None], int] = {}

    @property
    def is_wanted(self) -> bool:
        """Whether a job is waiting for room."""
        return bool(self._waiting)

    def _fits(self, nbytes: int) -> bool:
        spare = self.limit // 4 if self._is_small(nbytes) else 0
        return not self._held or self._held + nbytes <= self.limit + spare

    def _is_small(self, nbytes: int) -> bool:
        return nbytes <= self.limit // 16

    def try_take(self, nbytes: int) -> bool:
        if self._held and not (
            self._fits(nbytes) and (self._is_small(nbytes) or not self._waiting)
        ):
            return False
        self._held += nbytes
        return True

    def wait_and_take(self, nbytes: int) -> Steps[None]:
        granted: Future[None] = Future()
        self._waiting[granted] = nbytes
        try:
            yield granted
        except GeneratorExit:
            was_granted = self._waiting.pop(granted, None) is None
            self.give_back(nbytes if was_granted else 0)
            raise

    def give_back(self, nbytes: int) -> None:
        self._held -= nbytes
        if not self._waiting:
            return
        is_blocked = False
        for granted, wanted in list(self._waiting.items()):
            if self._fits(wanted) and (not is_blocked or self._is_small(wanted)):
                del self._waiting[granted]
                self._held += wanted
                granted.set_result(None)
            else:
                is_blocked = True
