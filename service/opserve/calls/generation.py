"""A request for generated tokens: a job for each choice, read as one stream."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from prometheus_client import Counter, Histogram

from opserve.caller import Caller
from opserve.calls.texts import TextOp
from opserve.pool.base import Pool
from opserve.pool.ticket import Outcome, Placement, Ticket
from opserve.problems import invalid, too_large
from opserve.protocol.generation import TOKEN_DTYPE, Batch, Generate, Sampling, Token
from opserve.protocol.ids import owner_tag
from opserve.protocol.jobs import Ping
from opserve.settings import Settings
from opserve_kernels.cache import Cache
from opserve_kernels.models.decoding import PAGE_ROWS, Decoding

MAX_CHOICES = 2048
_READ_AHEAD = 64  # tokens that may wait here for the request's reader
_REMEMBERED_PREFIXES = 1 << 14
# Rough speeds of a CPU worker, which only balance the workers' loads.
_PROMPT_FLOPS_PER_SECOND, _TOKEN_FLOPS_PER_SECOND = 2e11, 2e10
_FIRST_TOKEN_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)


class GenerationRequest(NamedTuple):
    prompts: Sequence[Sequence[int]]
    sampling: Sampling
    n: int = 1  # choices for each prompt
    max_tokens: int | None = None  # None: as many as the context and the limits allow
    stop_tokens: frozenset[int] = frozenset()
    top_logprobs: int = 0
    scores_prompt: bool = False  # its tokens come first, with their log-probabilities
    device: str = "auto"
    usual_tokens: int | None = None  # the most that it makes with no `max_tokens`


class _Meters:
    def __init__(self) -> None:
        text = "Tokens of prompts, those of them that were in the cache, and generated ones."
        tokens = Counter("opserve_generation_tokens", text, ["kind"], registry=None)
        self.prompt, self.cached, self.generated = map(
            tokens.labels, ("prompt", "cached", "generated")
        )
        self.first_token = Histogram(
            "opserve_first_token_seconds",
            "From a request's jobs being queued to its first generated token.",
            buckets=_FIRST_TOKEN_BUCKETS,
            registry=None,
        )
        self.collectors = tokens, self.first_token


class _ChoiceTicket(Ticket):
    """After its worker's death, it goes on from the tokens that have been read."""

    job: Generate
    is_stream = True

    def __init__(self, job: Generate, device: str, team: str, cost: float) -> None:
        super().__init__(job, Placement(device), team, cost=cost)
        self.made: list[int] = []  # since the job was last changed
        self.scored = job.scored_from

    def lose_worker(self, node: str) -> None:
        super().lose_worker(node)
        assert self.partials is not None
        tokens = self.job.tokens + np.array(self.made, TOKEN_DTYPE).tobytes()
        first_part, self.made = self.partials.drop_unread(), []
        self.job = self.job._replace(tokens=tokens, scored_from=self.scored, first_part=first_part)


class Tokens(AsyncIterator[Token]):
    """The tokens of all of a request's choices, each choice's in order."""

    def __init__(self, pool: Pool, meters: _Meters, request_id: str) -> None:
        self.cached_tokens = 0  # of the prompts, each counted once
        self.outcome: Outcome | None = None  # of the job that ended last
        self._pool, self._meters, self._request_id = pool, meters, request_id
        self._tasks: dict[int, asyncio.Task[None]] = {}  # of the unfinished choices
        self._unread: deque[Token] = deque()
        self._error: Exception | None = None
        self._has_news, self._has_room = asyncio.Event(), asyncio.Event()
        self._began: float | None = time.perf_counter()  # until the first token

    def add(self, choice: int, ticket: _ChoiceTicket) -> None:
        self._tasks[choice] = asyncio.create_task(self._run(choice, ticket))

    def stop(self, choice: int) -> None:
        """No more of its tokens come, and its worker frees its pages."""
        if task := self._tasks.pop(choice, None):
            task.cancel()
        self._unread = deque(token for token in self._unread if token.choice != choice)

    def stop_all(self) -> None:
        while self._tasks:
            self._tasks.popitem()[1].cancel()

    async def _run(self, choice: int, ticket: _ChoiceTicket) -> None:
        async def read(batches: AsyncIterator[Batch]) -> None:
            is_counted = ticket.job.choice > 0
            async for cached, batch in batches:
                if not is_counted:
                    is_counted = True
                    self.cached_tokens += cached
                    self._meters.prompt.inc(ticket.job.prompt_length)
                    self._meters.cached.inc(cached)
                ticket.workers_lost = 0  # it is blamed only for deaths with no token between them
                for fields in batch:
                    self._receive(Token(choice, *fields), ticket)
                self._has_news.set()
                while len(self._unread) >= _READ_AHEAD:
                    self._has_room.clear()
                    await self._has_room.wait()

        try:
            self.outcome = await self._pool.run(ticket, self._request_id, read)
        except Exception as error:
            self._error = error
        del self._tasks[choice]
        self._has_news.set()

    def _receive(self, token: Token, ticket: _ChoiceTicket) -> None:
        self._unread.append(token)
        if token.is_prompt:
            ticket.scored += 1
            return
        ticket.made.append(token.id)
        self._meters.generated.inc()
        if self._began is not None:
            self._meters.first_token.observe(time.perf_counter() - self._began)
            self._began = None

    async def __anext__(self) -> Token:
        while not self._unread:
            if self._error:
                raise self._error
            if not self._tasks:
                raise StopAsyncIteration
            self._has_room.set()
            self._has_news.clear()
            await self._has_news.wait()
        return self._unread.popleft()


class Generator:
    def __init__(self, settings: Settings, pool: Pool) -> None:
        self._settings, self._pool = settings, pool
        self._meters = _Meters()
        self.collectors = self._meters.collectors
        self._homes: Cache[str] = Cache(_REMEMBERED_PREFIXES)  # a prefix's hash, to a worker's id

    @contextlib.asynccontextmanager
    async def start(
        self, op: TextOp, request: GenerationRequest, caller: Caller
    ) -> AsyncIterator[Tokens]:
        """Leaving the block stops every job."""
        decoding, affordable = op.version.base.decoding, self.check(op, request)
        owner = owner_tag(caller.team.owner, self._pool.secret)
        adapter = str(op.version.folder) if op.version.adapter else None
        jobs = [j._replace(adapter=adapter) for j in _jobs(decoding, request, owner, affordable)]
        caller.lease.reserve(request.n * sum(len(job.tokens) for job in jobs))
        tokens, firsts = Tokens(self._pool, self._meters, caller.request_id), []
        try:
            for number, job in enumerate(jobs):
                reading = decoding.token_flops * job.prompt_length / _PROMPT_FLOPS_PER_SECOND
                cost = reading + decoding.token_flops * job.max_tokens / _TOKEN_FLOPS_PER_SECOND
                earlier = self._earlier_reader(job, reading)
                for choice in range(request.n):
                    own = job._replace(choice=choice)
                    ticket = _ChoiceTicket(own, request.device, caller.team.name, cost)
                    ticket.follows = earlier
                    tokens.add(number * request.n + choice, ticket)
                    if not choice:
                        firsts.append(earlier := ticket)
            yield tokens
        finally:
            tokens.stop_all()
            for ticket in firsts if len(self._pool.workers) > 1 else ():
                for _, prefix in _prefixes(ticket.job):
                    self._homes.put(prefix, ticket.worker_id)

    def check(self, op: TextOp, request: GenerationRequest) -> int:
        """Refuse a request by its sizes, reading no token. Returns the most tokens that the limit
        on work allows each choice."""
        self._pool.check_device(request.device)
        decoding = op.version.base.decoding
        if (choices := len(request.prompts) * request.n) > MAX_CHOICES:
            raise invalid(f"n: expected at most {MAX_CHOICES} choices in all, got {choices}")
        for prompt in request.prompts:
            _check_length(len(prompt), decoding.context, request.max_tokens)
        readers = request.n if request.scores_prompt else 1  # logits are not cached
        read = readers * sum(map(len, request.prompts))
        given = 1 if request.max_tokens is None else request.max_tokens
        limit = self._settings.max_flops
        if (flops := decoding.token_flops * (read + choices * given)) > limit:
            subject = "prompt" if decoding.token_flops * (read + choices) > limit else "max_tokens"
            raise too_large(subject, limit, "floating-point operations", "max-flops", flops)
        return (limit // decoding.token_flops - read) // max(1, choices)

    def _earlier_reader(self, job: Generate, reading: float) -> Ticket | None:
        """A stand-in for the job that left the longest prefix of this one in a worker's cache."""
        earlier = None
        for length, prefix in _prefixes(job) if len(self._pool.workers) > 1 else ():
            if worker_id := self._homes.get(prefix):
                earlier = Ticket(Ping(), Placement(), cost=reading * length / job.prompt_length)
                earlier.worker_id = worker_id
        return earlier


def _jobs(
    decoding: Decoding, request: GenerationRequest, owner: str, affordable: int
) -> list[Generate]:
    """Each prompt's first choice."""
    prompts = [_packed(prompt, decoding) for prompt in request.prompts]
    usual = min(affordable, request.usual_tokens or affordable)
    most = usual if request.max_tokens is None else request.max_tokens
    return [
        Generate(
            decoding.home, owner, tokens, length, min(most, decoding.context - length),
            request.max_tokens is None, request.sampling, 0, request.stop_tokens,
            request.top_logprobs, 0 if request.scores_prompt else length,
        )
        for tokens, length in zip(prompts, map(len, request.prompts), strict=True)
    ]  # fmt: skip


def _prefixes(job: Generate) -> Iterator[tuple[int, int]]:
    """The lengths and hashes of a few prefixes. They only guide the choice of a worker."""
    length, item = PAGE_ROWS, np.dtype(TOKEN_DTYPE).itemsize
    while length <= job.prompt_length:
        yield length, hash((job.adapter or job.folder, job.owner, job.tokens[: length * item]))
        length *= 2


def _check_length(length: int, context: int, max_tokens: int | None) -> None:
    if not length:
        raise invalid("prompt: expected at least one token, got none")
    if length > (most := context - (max_tokens != 0)):
        raise invalid(
            f"prompt: expected at most {most} tokens, as the model's context is {context}, "
            f"got {length}"
        )
    if length + (max_tokens or 0) > context:
        raise invalid(
            f"max_tokens: expected at most {context - length}, as the model's context is {context} "
            f"tokens and the prompt has {length}, got {max_tokens}"
        )


def _packed(prompt: Sequence[int], decoding: Decoding) -> bytes:
    for token in (min(prompt), max(prompt)):
        if not 0 <= token < decoding.vocab_size:
            raise invalid(f"prompt: expected token ids in [0, {decoding.vocab_size}), got {token}")
    return np.array(prompt, TOKEN_DTYPE).tobytes()
