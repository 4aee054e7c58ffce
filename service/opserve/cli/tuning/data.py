"""What a data file's columns ask for, its checked rows, and which of those are held out."""

import hashlib
import math
import re
import shlex
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import orjson

from opserve.cli.tuning.tables import Row, Table, column_name, read_table
from opserve.problems import CommandError
from opserve_kernels.errors import quote

Kind = Literal["embedder", "classifier", "reranker", "chat model"]

# The first that a file has decides.
_KINDS: dict[tuple[str, ...], Kind] = {
    ("query", "passage", "label"): "reranker",
    ("query", "passage"): "embedder",
    ("messages",): "chat model",
    ("prompt", "completion"): "chat model",
    ("text", "label"): "classifier",
}
_OPTIONAL = ("negative", "system")
ROLES = [*dict.fromkeys(role for roles in _KINDS for role in roles), *_OPTIONAL]
_NUMBERED_NEGATIVE = re.compile(r"negative[ _]?\d+")
_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
# What spreadsheets, R, pandas and databases write for a missing value, in their own letter case.
_MISSING = re.compile(
    r"NA|N/A|n/a|NaN|nan|<NA>|NULL|null|\\N|#N/A|#NAME\?|#(VALUE|REF|DIV/0|NUM|NULL|SPILL|ERROR)!"
)
_SPEAKERS = ("user", "assistant", "system", "developer", "tool")
_LEAST_ROWS = 10
_HELD_OUT = 0.1


class Example(NamedTuple):
    place: str
    texts: tuple[str, ...] = ()  # a text; or a query, its passage and any negatives
    messages: tuple[dict[str, Any], ...] = ()
    label: str | float | None = None


class Data(NamedTuple):
    kind: Kind
    examples: list[Example]


def read_data(path: Path, renamed: Mapping[str, str], literal: Collection[str] = ()) -> Data:
    """`renamed` has the columns of those roles that do not go by their own names. `literal` has the
    values that only look like marks of a missing one."""
    given = {role: column_name(column) for role, column in renamed.items()}
    sources = {role: role for role in ROLES if role not in given.values()} | given

    def roles_in(columns: Sequence[str]) -> tuple[str, ...] | None:
        present = {role for role, column in sources.items() if column in columns}
        asked = given.keys() - set(_OPTIONAL)
        fitting = (roles for roles in _KINDS if asked <= set(roles) <= present)
        return next(fitting, None) if present >= given.keys() else None

    table = read_table(path, lambda columns: roles_in(columns) is not None)
    if (roles := roles_in(table.columns)) is None:
        lacking = [column for column in given.values() if column not in table.columns]
        choices = "; ".join(" and ".join(roles) for roles in _KINDS)
        expected = f"a column named {quote(lacking[0])}" if lacking else f"the columns {choices}"
        hint = "" if lacking else "; --column text=review takes one by another name"
        raise CommandError(f"{path}: expected {expected}, got {quote(table.columns)}{hint}")
    marks = _marks(table, sources.get("label")).difference(literal)
    examples = [_example(row, roles, sources, marks) for row in table.rows]
    if len(examples) < _LEAST_ROWS:
        raise CommandError(f"{path}: expected at least {_LEAST_ROWS} rows, got {len(examples)}")
    kind = _KINDS[roles]
    examples = _with_one_spelling(examples) if kind == "classifier" else examples
    if "label" in roles and len({example.label for example in examples}) < 2:
        raise CommandError(f"{path}: expected several labels, got only {quote(examples[0].label)}")
    return Data(kind, examples)


def _marks(table: Table, label: str | None) -> set[str]:
    """The values that may stand for a missing one. None is a common label, but not of numbers."""
    texts = (x.strip() for row in table.rows for x in row.cells.values() if isinstance(x, str))
    marks = set(filter(_MISSING.fullmatch, texts))
    labels = {str(row.cells[label]).strip() for row in table.rows if label in row.cells} - marks
    words = {each for each in labels if _number(each) is None and each.lower() not in _TRUTHS}
    return marks | words if words == {"None"} and len(labels) > 2 else marks


def _example(
    row: Row, roles: Sequence[str], sources: Mapping[str, str], marks: Collection[str]
) -> Example:
    cells = {n: x for n, x in row.cells.items() if not (isinstance(x, str) and x.strip() in marks)}

    def cell(role: str, read: Callable[[Any], Any]) -> Any:
        column = sources.get(role, role)
        try:
            if column not in row.cells:
                raise ValueError("expected a value, got none")
            if column not in cells:
                raise ValueError(
                    f"expected a value, got {quote(mark := row.cells[column].strip())}, which "
                    "often marks a missing one; fill it in or remove the row, or give "
                    f"--literal {shlex.quote(mark)} if it is meant"
                )
            return read(row.cells[column])
        except ValueError as error:
            raise CommandError(f"{row.place}: {column}: {error}") from None

    def opening(messages: Sequence[dict[str, Any]]) -> Sequence[dict[str, Any]]:
        if sources.get("system") not in cells or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": cell("system", _text)}, *messages]

    match roles:
        case ("messages",):
            return Example(row.place, messages=tuple(opening(cell("messages", _messages))))
        case ("prompt", "completion"):
            user = cell("prompt", lambda value: _turns(value, "user"))
            answer = cell("completion", lambda value: _turns(value, "assistant"))
            return Example(row.place, messages=tuple(opening([*user, *answer])))
        case ("text", "label"):
            return Example(row.place, (cell("text", _text),), label=cell("label", _class))
    pair = cell("query", _text), cell("passage", _text)
    if "label" in roles:
        return Example(row.place, pair, label=cell("label", _relevance))
    negatives = cell("negative", _texts) if sources.get("negative") in cells else []
    for column in filter(_NUMBERED_NEGATIVE.fullmatch, cells):
        negatives += cell(column, _texts)
    return Example(row.place, (*pair, *negatives))


def _text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"expected text, got {quote(value)}")
    return str(value).strip()


def _texts(value: object) -> list[str]:
    return list(filter(None, map(_text, value if isinstance(value, list) else [value])))


def _turns(value: object, role: str) -> Sequence[dict[str, Any]]:
    if isinstance(value, list):
        return _messages(value, needs_answer=role == "assistant")
    # An answer may be code that starts with its indentation.
    is_exact = isinstance(value, str) and role == "assistant"
    return [{"role": role, "content": str(value).rstrip() if is_exact else _text(value)}]


def _messages(value: object, *, needs_answer: bool = True) -> tuple[dict[str, Any], ...]:
    messages = orjson.loads(value) if isinstance(value, str) else value
    if not isinstance(messages, list):
        raise ValueError(f"expected a list of messages, got {quote(messages)}")
    for message in messages:
        fields = message if isinstance(message, dict) else {}
        if not all(isinstance(fields.get(key), str) for key in ("role", "content")):
            raise ValueError(
                f"expected each message's role and content as text, got {quote(message)}"
            )
    # Parquet gives every message the fields that any has.
    found = tuple(
        {key: each for key, each in message.items() if each is not None}
        | {"role": message["role"].strip().lower()}
        for message in messages
    )
    if odd := [message["role"] for message in found if message["role"] not in _SPEAKERS]:
        raise ValueError(f"expected the role {' or '.join(_SPEAKERS)}, got {quote(odd[0])}")
    if odd := [message["weight"] for message in found if message.get("weight", 1) != 1]:
        raise ValueError(f"expected no weight, since every answer is learned, got {quote(odd[0])}")
    if needs_answer and not any(message["role"] == "assistant" for message in found):
        raise ValueError("expected a message whose role is assistant, since only those are learned")
    return found


def _number(text: str) -> float | None:
    try:
        return number if math.isfinite(number := float(text.replace(",", "."))) else None
    except ValueError:
        return None


def _class(value: object) -> str:
    """A column of whole numbers is often saved as 1.0 and 2.0."""
    name = " ".join(_text(str(value) if isinstance(value, bool) else value).split())
    whole, point, zeros = name.replace(",", ".").partition(".")
    return whole if point and _number(whole) is not None and zeros in ("0", "00") else name


def _relevance(value: object) -> float:
    number = _TRUTHS.get(text := str(value).strip().lower(), _number(text))
    if number is None or not 0 <= number <= 1:
        raise ValueError(f"expected a number from 0 to 1, or true or false, got {quote(value)}")
    return number


def key_of(text: str) -> str:
    """Texts with the same key are duplicates."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _with_one_spelling(examples: list[Example]) -> list[Example]:
    """Labels that differ only in case or a full stop are one, spelled the commonest way."""
    usual: dict[str, str] = {}
    for label, _ in Counter(str(example.label) for example in examples).most_common():
        usual.setdefault(key_of(label).removesuffix("."), label)
    keys = (key_of(str(example.label)).removesuffix(".") for example in examples)
    return [each._replace(label=usual[key]) for each, key in zip(examples, keys, strict=True)]


def _question(example: Example) -> str:
    asked = (message["content"] for message in example.messages if message["role"] != "assistant")
    return key_of(example.texts[0] if example.texts else "\0".join(asked))


def _groups(keys: Sequence[Sequence[str]]) -> dict[str, list[int]]:
    """The rows that are linked by any of their keys, under one of those keys."""
    parents: dict[str, str] = {}

    def root(key: str) -> str:
        while (parent := parents.setdefault(key, key)) != key:
            parents[key] = parents[parent]
            key = parent
        return key

    for own in keys:
        roots = list(map(root, own))
        parents.update(dict.fromkeys(roots, min(roots)))
    groups = defaultdict(list)
    for row, own in enumerate(keys):
        groups[root(own[0])].append(row)
    return groups


def split(data: Data, seed: int) -> tuple[list[int], list[int]]:
    """The rows to train on, and about a tenth to hold out. Rows that ask the same stay together.
    So do an embedder's rows with the same passage, unless passages are so few as to be classes."""
    wanted = _HELD_OUT * len(data.examples)
    groups = _groups([[_question(example)] for example in data.examples])
    if data.kind == "embedder":
        linked = _groups([list(map(key_of, example.texts[:2])) for example in data.examples])
        if sum(len(rows) for rows in linked.values() if len(rows) <= wanted / 2) >= 2 * wanted:
            groups = linked
    order = sorted(groups, key=lambda key: hashlib.sha256(f"{seed} {key}".encode()).digest())
    held: list[int] = []
    for rows in map(groups.__getitem__, order):
        if len(held) < wanted and len(rows) <= max(1, wanted / 2):
            held += rows
    held = held or min(groups.values(), key=len)
    if len(groups) < 2:
        raise CommandError("expected rows that differ, so that some can be held out")
    return sorted(set(range(len(data.examples))).difference(held)), sorted(held)
