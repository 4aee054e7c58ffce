"""One choice of one request, while a worker generates it."""

from array import array
from concurrent.futures import Future
from itertools import count

from opserve.protocol.generation import Finish, Generate
from opserve.state.versions import Version
from opserve.worker.fibers import Fiber
from opserve.worker.generation.pages import Pages, next_key
from opserve_kernels.models.decoding import PAGE_ROWS

_ARRIVALS = count()


class Sequence:
    def __init__(self, fiber: Fiber, most_tokens: int, adapter: Version | None = None) -> None:
        """`most_tokens` is how many the whole cache holds."""
        job: Generate = fiber.job
        self.fiber, self.job, self.adapter = fiber, job, adapter
        self.arrival = next(_ARRIVALS)
        self.tokens = array("i", job.tokens)
        self.end = min(job.prompt_length + job.max_tokens, most_tokens)  # its length at most
        self.scored = job.scored_from  # the next of the prompt's tokens to send
        self.pages: list[int] = []  # none while it waits for room
        self.computed = 0  # the tokens whose keys and values are in those pages
        self.cached: int | None = None  # how many it found there when it began
        self.is_over = False
        self.is_suspect = False  # whether a step that it shared has just failed
        self.error: Exception | None = None
        self.woken: Future[None] | None = None  # while its fiber sleeps
        self._keys = [next_key((job.adapter or job.folder).encode(), job.owner.encode())]

    @property
    def left(self) -> int:
        """The tokens to compute before the next is chosen."""
        return len(self.tokens) - self.computed

    @property
    def wanted_pages(self) -> int:
        return -(-len(self.tokens) // PAGE_ROWS)

    @property
    def first_needed(self) -> int:
        """The first position whose logits are still needed."""
        is_scoring = self.scored < self.job.prompt_length
        return max(0, self.scored - 1) if is_scoring else len(self.tokens) - 1

    @property
    def finish(self) -> Finish:
        if len(self.tokens) > self.job.prompt_length and self.tokens[-1] in self.job.stop_tokens:
            return "stop"
        return "length" if len(self.tokens) >= self.end else None

    @property
    def is_complete(self) -> bool:
        return self.scored >= self.job.prompt_length and self.finish is not None

    def key(self, page: int) -> bytes:
        keys = self._keys
        while len(keys) <= page + 1:
            first = (len(keys) - 1) * PAGE_ROWS
            keys.append(next_key(keys[-1], self.tokens[first : first + PAGE_ROWS].tobytes()))
        return keys[page + 1]

    def will_fill(self, page: int, key: bytes) -> bool:
        """Whether it has yet to compute this page of its known tokens."""
        is_ahead = self.computed < (page + 1) * PAGE_ROWS <= len(self.tokens)
        return is_ahead and self.key(page) == key

    def advance(self, rows: int, pages: Pages) -> None:
        for page in range(self.computed // PAGE_ROWS, (self.computed + rows) // PAGE_ROWS):
            pages.publish(self.pages[page], self.key(page))
        self.computed += rows
        self.is_suspect = False

    def release(self, pages: Pages) -> None:
        pages.release(self.pages)
        self.pages, self.computed = [], 0

    def wake(self) -> None:
        if woken := self.woken:
            self.woken = None
            woken.set_result(None)
