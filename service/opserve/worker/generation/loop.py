"""The loop of one model, whose every step serves all of its sequences.

Each sequence is a fiber. One of each team's is its driver, and the others sleep. A driver spends
its turns on the shared step, and is charged for them. So the scheduler shares out the worker
between generating and other work, and between teams, as it does for any job.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future

from opserve.problems import ProblemError
from opserve.protocol.generation import TokenFields
from opserve.worker.fibers import AWAIT_READER, SharedParts, Steps
from opserve.worker.generation.choosing import Chosen, choose, picks_of
from opserve.worker.generation.device import DeviceModel
from opserve.worker.generation.pages import Pages
from opserve.worker.generation.planning import admit, by_priority, chunks_of, in_one_bank
from opserve.worker.generation.sequence import Sequence
from opserve_kernels.dtypes import HostArray
from opserve_kernels.errors import DeviceLostError


class Loop:
    def __init__(self, model: DeviceModel, find_room: Callable[["Loop", int], Steps[None]]) -> None:
        """`find_room` resizes the cache if that is due, to at least so many pages."""
        self.model = model
        self.pages = Pages(0)
        self.sequences: list[Sequence] = []  # in order of arrival
        self.is_cramped = False  # whether its latest step lacked pages
        self.evictions = 0  # of running sequences
        self.last_used = time.monotonic()
        self._find_room = find_room
        self._drivers: dict[str, Sequence] = {}
        self._step: Steps[SharedParts] | None = None  # while it is paused
        self._members: list[Sequence] = []  # of that step
        self._awaited: Future[None] = Future()  # is cancelled once the step can go on
        self._awaited.cancel()
        self._steps = 0

    @property
    def nbytes(self) -> int:
        return self.pages.count * self.model.decoding.page_bytes

    def resize(self, pages: int) -> None:
        """Empty the cache. Its sequences compute their tokens again."""
        if self._members:
            self._drop_step()
        for sequence in self.sequences:
            self.evictions += bool(sequence.pages)
            sequence.release(self.pages)
        self.pages, self.is_cramped = Pages(0), False
        self.model.resize(pages)
        self.pages = Pages(pages)

    def serve(self, sequence: Sequence, pause: HostArray) -> Steps[None]:
        fiber, team = sequence.fiber, sequence.fiber.team
        self.sequences.append(sequence)
        try:
            while not sequence.is_over:
                if fiber.is_ahead_of_reader:
                    self._hand_over(sequence)
                    yield AWAIT_READER
                elif self._drivers.setdefault(team, sequence) is not sequence:
                    sequence.woken = Future()
                    yield sequence.woken
                else:
                    fiber.is_driver = True
                    yield self._drive(team, pause)
        finally:
            sequence.woken = None
            self._retire(sequence)
            self._hand_over(sequence)
            if all(each.is_over for each in self._members or self.sequences):
                self._drop_step()
        if sequence.error:
            raise sequence.error

    def _hand_over(self, sequence: Sequence) -> None:
        """Unless its team has another driver, wake one. If that cannot drive, it wakes the next."""
        team, sequence.fiber.is_driver = sequence.fiber.team, False
        if self._drivers.get(team, sequence) is sequence:
            self._drivers.pop(team, None)
            sleepers = (each for each in self.sequences if each.woken and each.fiber.team == team)
            if sleeper := next(sleepers, None):
                sleeper.wake()

    def _retire(self, sequence: Sequence, error: Exception | None = None) -> None:
        """A paused step may still write to its pages, but only a later step gives them out."""
        if not sequence.is_over:
            sequence.is_over, sequence.error, self.last_used = True, error, time.monotonic()
            self.sequences.remove(sequence)
            sequence.release(self.pages)
            sequence.wake()

    def _drop_step(self) -> None:
        if self._step:
            self._step.close()
        self._step, self._members = None, []
        self._awaited.cancel()

    def _drive(self, team: str, pause: HostArray) -> Future[None] | SharedParts | None:
        """Take the step to its end or to a pause. Returns what it has made, or waits for."""
        if not self._awaited.done():
            return self._awaited
        self._step = self._step or self._new_step(team, pause)
        try:
            if isinstance(outcome := next(self._step), Future):
                # Drivers must wake too if the step is dropped, so they wait for a stand-in.
                awaited = self._awaited = Future()
                outcome.add_done_callback(lambda _: awaited.cancel())
                return awaited
        except StopIteration as end:
            self._drop_step()
            parts: SharedParts = end.value
            return parts
        except DeviceLostError:
            raise
        except Exception as error:
            # A step that has no members yet was finding room for the first sequence.
            suspects = self._members or by_priority(self.sequences)[:1]
            for sequence in suspects:  # each runs alone, so that only the one at fault fails
                sequence.is_suspect = True
            if len(suspects) == 1:
                self._retire(suspects[0], error)
            self._drop_step()
        return None

    def _new_step(self, team: str, pause: HostArray) -> Steps[SharedParts]:
        ranked = by_priority(self.sequences)
        if ranked[0].wanted_pages > self.pages.count or self.is_cramped:
            yield from self._find_room(self, ranked[0].wanted_pages)
            ranked = by_priority(self.sequences)
        running, self.is_cramped, evictions = admit(ranked, self.pages)
        self.evictions += evictions
        if not running:
            return SharedParts({})
        self._steps += 1
        running = [each for each in running if each.is_suspect][:1] or in_one_bank(running)
        chunks = chunks_of(running, team, shortest_first=self._steps % 2 == 0)
        self._members, picks = [sequence for sequence, _ in chunks], picks_of(chunks)
        states = yield from self.model.states(chunks, team, pause)
        chosen = yield from choose(self.model, states, picks, team, pause)
        by_sequence: defaultdict[Sequence, list[Chosen]] = defaultdict(list)
        for each in chosen:
            by_sequence[each.sequence].append(each)
        parts = {}
        for sequence, rows in chunks:
            if sequence.is_over:
                continue
            try:
                sequence.advance(rows, self.pages)
                if tokens := self._take(sequence, by_sequence[sequence]):
                    parts[sequence.fiber] = sequence.cached, tokens
            except Exception as error:  # others have their tokens, so the step cannot run again
                self._retire(sequence, error)
        return SharedParts(parts)

    def _take(self, sequence: Sequence, chosen: list[Chosen]) -> list[TokenFields]:
        """Add tokens to a sequence, which they may end. Returns what its caller is to be sent."""
        batch: list[TokenFields] = []
        if sequence.scored == 0:  # nothing predicts the first token
            batch.append((sequence.tokens[0], 0.0, (), True, None))
            sequence.scored = 1
        for _, token, logprob, top in chosen:
            if math.isnan(logprob):
                detail = "model: its logits for this prompt are not numbers"
                self._retire(sequence, ProblemError("not_a_number", detail))
                break
            if sequence.scored < sequence.job.prompt_length:
                sequence.scored += 1
                batch.append((token, logprob, top, True, None))
            else:
                sequence.tokens.append(token)
                batch.append((token, logprob, top, False, sequence.finish))
        if sequence.is_complete:
            self._retire(sequence)
        return batch
