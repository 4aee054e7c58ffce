"""Run a text model on texts. They are tokenized on threads, and sent to the pool in packs."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple
from weakref import WeakKeyDictionary

from opserve.caller import Caller
from opserve.calls.packs import Packs
from opserve.offload import run_work
from opserve.pool.ticket import Outcome
from opserve.problems import ProblemError, invalid
from opserve.state.versions import FILES, Version
from opserve.store.records import Entry
from opserve.store.snapshot import Snapshot, plain_name
from opserve.text.templates import Conversation, Renderers, characters_in
from opserve.text.tokenizer import MOST_CHARACTERS, Reading, TextTokenizer
from opserve.text.tokens import Tokens, result_shape, runs_within
from opserve.turns import Turns
from opserve_client.wire.message import Array
from opserve_kernels.models import TextModel

MOST_ROWS = 1 << 16
MOST_REQUEST_CHARACTERS = 1 << 27  # that may have to be read
# A thread takes this much at a time, so that an abandoned call stops, and others get turns.
_CHARACTERS_AT_ONCE, _ROWS_AT_ONCE = 1 << 15, 256
_BYTES_PER_CHARACTER = 128  # while it is being tokenized
_TOKENIZERS_AT_START = 8  # so that many stored models do not delay the start for long
_BYTES_PER_TOKEN = 32  # an id and one more int64, in the parts and in the whole


class TextOp(NamedTuple):
    snapshot: Snapshot
    key: str  # in the snapshot
    entry: Entry
    version: Version
    model: TextModel

    @property
    def name(self) -> str:
        return plain_name(self.key)

    @property
    def label(self) -> str:
        return self.entry.spelling


def text_op_of(snapshot: Snapshot, resolved: str) -> TextOp | None:
    if (version := snapshot.versions.get(resolved)) is None or version.text is None:
        return None
    return TextOp(snapshot, resolved, snapshot.records[resolved], version, version.text)


def text_op(snapshot: Snapshot, spelling: str) -> TextOp:
    name = snapshot.find(spelling).name
    if (found := text_op_of(snapshot, name)) is None:
        cause = "expected a text model, but this op was not stored from a Hugging Face folder"
        raise invalid(f"{plain_name(name)}: {cause}")
    return found


def text_ops(snapshot: Snapshot) -> list[TextOp]:
    return [found for name in sorted(snapshot.current) if (found := text_op_of(snapshot, name))]


class TextResult(NamedTuple):
    values: Array  # the model's default output, with a row for each text
    lengths: Array  # in tokens
    truncated: list[int]
    outcome: Outcome


class Texts:
    def __init__(self, packs: Packs, renderers: Renderers) -> None:
        self._packs = packs
        self._renderers = renderers
        self._tokenizers: WeakKeyDictionary[Version, TextTokenizer] = WeakKeyDictionary()
        self._loading = Turns()

    async def load_tokenizers(self, versions: Iterable[Version]) -> None:
        """The library holds the GIL while it reads one, so that is best done before any call."""
        owners = {version.tokenizing for version in versions if version.text}
        for version in sorted(owners, key=lambda each: -each.created)[:_TOKENIZERS_AT_START]:
            with contextlib.suppress(ProblemError, OSError):  # a call will report it
                self._tokenizers[version] = await asyncio.to_thread(_read_tokenizer, version)

    async def tokenizer(self, op: TextOp, caller: Caller) -> TextTokenizer:
        if (version := op.version.tokenizing) not in self._tokenizers:
            async with self._loading.alone(version.id):
                if version not in self._tokenizers:
                    load = functools.partial(_read_tokenizer, version)
                    self._tokenizers[version] = await run_work(caller.lease, load, is_long=True)
        return self._tokenizers[version]

    async def run(
        self,
        op: TextOp,
        texts: Sequence[str],
        caller: Caller,
        pairs: Sequence[str] | None = None,
        *,
        truncate: bool | None = None,
        prompt_name: str | None = None,
        device: str = "auto",
        names: tuple[str, str] = ("text", "text_pair"),
        check_shape: Callable[[tuple[int, int]], None] | None = None,
    ) -> TextResult:
        """Nothing is computed until every text has passed, and the result's shape `check_shape`."""
        tokens = await self.tokenize(
            op, texts, caller, pairs, truncate=truncate, prompt_name=prompt_name, names=names
        )
        tokens.check_none_is_empty(names[0])
        if check_shape:
            check_shape(result_shape(op.model, tokens))
        values, outcome = await self._packs.run(op.snapshot, op.key, tokens, device, caller)
        return TextResult(values, tokens.lengths, tokens.truncated, outcome)

    async def tokenize(
        self,
        op: TextOp,
        texts: Sequence[str],
        caller: Caller,
        pairs: Sequence[str] | None = None,
        *,
        truncate: bool | None = None,
        prompt_name: str | None = None,
        add_special_tokens: bool = True,
        names: tuple[str, str] = ("text", "text_pair"),
    ) -> Tokens:
        if pairs is not None and len(pairs) != len(texts):
            raise invalid(
                f"{names[1]}: expected one for each of {len(texts)} texts, got {len(pairs)}"
            )
        _check_rows(names[0], len(texts))
        tokenizer = await self.tokenizer(op, caller)
        cuts = op.entry.truncate if truncate is None else truncate
        reading = Reading(cuts, prompt_name, add_special_tokens, names)
        prompt = len(tokenizer.prompt(prompt_name))
        sizes = [prompt + min(len(text), MOST_CHARACTERS) for text in texts]
        for row, pair in enumerate(pairs or ()):
            sizes[row] += min(len(pair), MOST_CHARACTERS)
        _check_characters(names[0], sum(sizes))
        runs = runs_within([0, *accumulate(sizes)], _CHARACTERS_AT_ONCE, _ROWS_AT_ONCE)
        parts = []
        for rows in list(runs) or [slice(0, 0)]:
            others = None if pairs is None else pairs[rows]
            encode = functools.partial(tokenizer.encode, texts[rows], others, reading, rows.start)
            parts.append(await _tokens_from(encode, sum(sizes[rows]), caller))
        return await _joined(parts, caller)

    async def tokenize_chats(
        self,
        op: TextOp,
        conversations: Sequence[Conversation],
        caller: Caller,
        *,
        add_generation_prompt: bool = True,
        wants_loss_mask: bool = False,
        truncate: bool | None = False,
    ) -> Tokens:
        _check_rows("messages", count := len(conversations))
        subjects = ["messages"] if count == 1 else [f"messages[{row}]" for row in range(count)]
        sizes = map(characters_in, subjects, conversations)
        _check_characters(
            "messages", await run_work(caller.lease, lambda: sum(sizes), is_long=count > 1)
        )
        tokenizer, parts = await self.tokenizer(op, caller), []
        cuts = op.entry.truncate if truncate is None else truncate
        for row, (subject, messages) in enumerate(zip(subjects, conversations, strict=True)):
            text, spans = await self._renderers.render(
                caller.team.owner,
                tokenizer,
                messages,
                subject,
                add_generation_prompt=add_generation_prompt,
                wants_spans=wants_loss_mask,
            )
            encode = functools.partial(
                tokenizer.encode_chat, text, spans, subject, row, truncate=cuts
            )
            parts.append(await _tokens_from(encode, len(text), caller))
        return await _joined(parts, caller)


def _read_tokenizer(version: Version) -> TextTokenizer:
    assert version.text is not None
    return TextTokenizer(version.folder / FILES, version.text)


async def _tokens_from(encode: Callable[[], Tokens], characters: int, caller: Caller) -> Tokens:
    caller.lease.reserve(working := characters * _BYTES_PER_CHARACTER)
    tokens = await run_work(caller.lease, encode, is_long=True)
    caller.lease.reserve(len(tokens.ids) * _BYTES_PER_TOKEN - working)
    return tokens


async def _joined(parts: list[Tokens], caller: Caller) -> Tokens:
    return await run_work(caller.lease, lambda: Tokens.joined(parts), is_long=len(parts) > 1)


def _check_rows(name: str, count: int) -> None:
    if count > MOST_ROWS:
        raise ProblemError("too_large", f"{name}: expected at most {MOST_ROWS} rows, got {count}")


def _check_characters(name: str, count: int) -> None:
    if count > MOST_REQUEST_CHARACTERS:
        expected = f"expected at most {MOST_REQUEST_CHARACTERS} characters in all"
        raise ProblemError("too_large", f"{name}: {expected}, got {count}")
