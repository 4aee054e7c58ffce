"""POST /v1/chat/completions and /v1/completions, streamed or not."""

import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple, TypeVar

import orjson

from opserve.caller import Caller
from opserve.calls.deadlines import Deadline
from opserve.calls.generation import MAX_CHOICES, GenerationRequest, Tokens
from opserve.calls.texts import TextOp
from opserve.http.endpoint import Service
from opserve.http.events import Events, EventWriter
from opserve.http.exchange import Exchange, Reply
from opserve.http.formats import LONG_LIST
from opserve.http.openai.choices import ChatChoice, Choice, Json, TextChoice
from opserve.http.openai.fields import ChatFields, CompletionFields, GenerationFields
from opserve.http.openai.requests import read_request
from opserve.offload import run_work
from opserve.problems import ProblemError, invalid
from opserve.protocol.generation import Sampling, Token
from opserve.text.tokenizer import TRUNCATE_HINT
from opserve.text.writing import Vocabulary
from opserve_client.wire.message import Body

T = TypeVar("T")

_COMPLETION_TOKENS = 16  # OpenAI's default, on that route alone
_SEEDS = 2**53  # a drawn seed survives JavaScript's numbers
_BYTES_PER_ENTRY = 600  # of a token or an alternative to it that waits for the reply


class _Completion(NamedTuple):
    fields: GenerationFields
    op: TextOp
    request: GenerationRequest
    choices: Sequence[Choice]
    deadline: float  # on the monotonic clock


async def complete_chat(
    service: Service, exchange: Exchange, caller: Caller
) -> Reply | EventWriter:
    fields, op = await read_request(service, exchange, caller, ChatFields)
    deadline = time.monotonic() + fields.timeout
    if fields.top_logprobs and not fields.logprobs:
        raise invalid("top_logprobs: expected logprobs to be true too")
    _check_choices(fields, 1)
    async with _tokenizing(fields):
        tokenizer = await service.texts.tokenizer(op, caller)
        chat = await service.texts.tokenize_chats(
            op, [fields.conversation()], caller, add_generation_prompt=True, truncate=False
        )
    # A template ends a turn with the tokenizer's token, which a tuned model's config may lack.
    turn_end = tokenizer.backend.token_to_id(tokenizer.special.get("eos_token", ""))
    request = _request(fields, op, [chat.row(0)], None, [] if turn_end is None else [turn_end])
    request = request._replace(top_logprobs=fields.top_logprobs)
    vocabulary, stops = Vocabulary(tokenizer.backend), _stops(fields, op)
    wanted = {"gives_logprobs": fields.logprobs, "gives_ids": fields.return_token_ids}
    choices = [ChatChoice(index, vocabulary, stops, **wanted) for index in range(fields.n)]
    return await _answer(
        service, exchange, caller, _Completion(fields, op, request, choices, deadline)
    )


async def complete_text(
    service: Service, exchange: Exchange, caller: Caller
) -> Reply | EventWriter:
    fields, op = await read_request(service, exchange, caller, CompletionFields)
    deadline = time.monotonic() + fields.timeout
    _check_choices(fields, len(fields.prompt))
    texts = [each for each in fields.prompt if isinstance(each, str)]
    prompts = [each for each in fields.prompt if isinstance(each, list)]
    async with _tokenizing(fields):
        vocabulary = Vocabulary((await service.texts.tokenizer(op, caller)).backend)
        if texts:
            tokens = await service.texts.tokenize(
                op, texts, caller, truncate=False, names=("prompt", "")
            )
            prompts = [tokens.row(row) for row in range(len(texts))]
    gives_logprobs = fields.logprobs is not None
    request = _request(fields, op, prompts, _COMPLETION_TOKENS, [])._replace(
        top_logprobs=fields.logprobs or 0, scores_prompt=fields.echo and gives_logprobs
    )
    service.generator.check(op, request)  # before the ids are decoded, which is slow
    stops, gives_ids = _stops(fields, op), fields.return_token_ids

    def begin_choices() -> list[Choice]:
        choices: list[Choice] = []
        for prompt, text in zip(prompts, texts or map(vocabulary.text_of, prompts), strict=True):
            caller.lease.reserve(4 * len(text) * fields.n * fields.echo)
            for _ in range(fields.n):
                choice = TextChoice(
                    len(choices),
                    vocabulary,
                    stops,
                    gives_logprobs=gives_logprobs,
                    gives_ids=gives_ids,
                )
                choice.follow(prompt, text, echoes=fields.echo)
                choices.append(choice)
        return choices

    is_long = fields.n * sum(map(len, prompts)) > LONG_LIST
    choices = await run_work(caller.lease, begin_choices, is_long=is_long)
    return await _answer(
        service, exchange, caller, _Completion(fields, op, request, choices, deadline)
    )


@contextlib.asynccontextmanager
async def _tokenizing(fields: GenerationFields) -> AsyncIterator[None]:
    try:
        async with Deadline(fields.timeout):
            yield
    except ProblemError as problem:
        problem.detail = problem.detail.removesuffix(TRUNCATE_HINT)  # a prompt is never cut
        raise


def _check_choices(fields: GenerationFields, prompts: int) -> None:
    if not prompts:
        raise invalid("prompt: expected at least one, got none")
    if prompts * fields.n > MAX_CHOICES:
        raise invalid(f"n: expected at most {MAX_CHOICES} choices in all, got {prompts * fields.n}")


def _either(given: T | None, default: T) -> T:
    return default if given is None else given


def _stops(fields: GenerationFields, op: TextOp) -> list[str]:
    return [stop for stop in _either(fields.stop, op.model.generation.stop_strings) if stop]


def _request(
    fields: GenerationFields,
    op: TextOp,
    prompts: Sequence[Sequence[int]],
    usual_tokens: int | None,
    more_ends: Sequence[int],
) -> GenerationRequest:
    defaults = op.model.generation
    sampling = Sampling(
        _either(fields.seed, secrets.randbelow(_SEEDS)),
        _either(fields.temperature, defaults.temperature if defaults.do_sample else 0),
        _either(fields.top_p, defaults.top_p),
        _either(fields.top_k, defaults.top_k),
        _either(fields.repetition_penalty, defaults.repetition_penalty),
        fields.frequency_penalty,
        fields.presence_penalty,
    )
    ends = frozenset(() if fields.ignore_eos else (*defaults.eos_token_id, *more_ends))
    usual = defaults.max_new_tokens or usual_tokens
    return GenerationRequest(
        prompts,
        sampling,
        fields.n,
        fields.max_tokens,
        ends,
        device=fields.device,
        usual_tokens=usual,
    )


async def _answer(
    service: Service, exchange: Exchange, caller: Caller, completion: _Completion
) -> Reply | EventWriter:
    fields, op, request, choices, deadline = completion
    is_chat = isinstance(fields, ChatFields)
    kind = f"chat.completion{'.chunk' * fields.stream}" if is_chat else "text_completion"
    head = {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
        "object": kind,
        "created": int(time.time()),
        "model": op.label,
        "seed": request.sampling.seed,
    }
    once: Json = {}  # in a stream, these come with the first chunk
    if fields.return_token_ids:
        prompts = request.prompts
        once["prompt_token_ids"] = prompts[0] if len(prompts) == 1 else prompts

    @contextlib.asynccontextmanager
    async def generating() -> AsyncIterator[Tokens]:
        async with service.generator.start(op, request, caller) as tokens:
            yield tokens
        exchange.end_stage("compute")

    async def stream(events: Events) -> None:
        wants_usage = fields.stream_options.get("include_usage")
        shared = {**head, "usage": None} if wants_usage else head

        # OpenAI's client expects each choice of a chat to open in order, with no token.
        openings = [choice.take(is_chunk=True) for choice in choices if is_chat]

        async def send(changed: Sequence[Choice]) -> None:
            for taken in [*openings, *(c.take(is_chunk=True) for c in changed if c.has_news)]:
                await events.add(b"", Reply.of_json({**shared, **once, "choices": [taken]}).body)
                once.clear()
            openings.clear()

        async with generating() as tokens:
            changes = _changes(tokens, choices)
            async with Deadline(deadline - time.monotonic()):
                first = await anext(changes)
            await send(first)
            async for changed in changes:
                await send(changed)
        if wants_usage:
            last = {**head, "choices": [], "usage": _usage(completion, tokens)}
            await events.add(b"", Reply.of_json(last).body)
        await events.end_with(b"", Body(6, [b"[DONE]"]))

    if fields.stream:
        return stream
    entries = 0
    async with Deadline(deadline - time.monotonic()), generating() as tokens:
        async for token in tokens:
            caller.lease.reserve(_BYTES_PER_ENTRY * (1 + len(token.top)))
            entries += 1 + len(token.top)
            _add(token, tokens, choices)

    def encode() -> Reply:
        taken = []
        for choice in choices:
            choice.end("length")
            taken.append(orjson.Fragment(orjson.dumps(choice.take(is_chunk=False))))
        return Reply.of_json(
            {**head, **once, "choices": taken, "usage": _usage(completion, tokens)}
        )

    return await run_work(caller.lease, encode, is_long=entries > LONG_LIST // 8)


def _add(token: Token, tokens: Tokens, choices: Sequence[Choice]) -> Choice:
    choice = choices[token.choice]
    choice.add(token)
    if choice.finish and not token.finish:  # it met a stop string
        tokens.stop(choice.index)
    return choice


async def _changes(tokens: Tokens, choices: Sequence[Choice]) -> AsyncIterator[Sequence[Choice]]:
    """The choice of each token, and lastly those that were asked for no tokens."""
    async for token in tokens:
        yield [_add(token, tokens, choices)]
    unfinished = [choice for choice in choices if not choice.finish]
    for choice in unfinished:
        choice.end("length")
    yield unfinished


def _usage(completion: _Completion, tokens: Tokens) -> dict[str, Any]:
    read = sum(map(len, completion.request.prompts))
    made = sum(choice.generated for choice in completion.choices)
    return {
        "prompt_tokens": read,
        "completion_tokens": made,
        "total_tokens": read + made,
        "prompt_tokens_details": {"cached_tokens": tokens.cached_tokens},
    }
