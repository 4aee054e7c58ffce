"""The teams that may call: those of --keys-file, and one for each of OPSERVE_API_KEYS."""

import hashlib
import logging
import tomllib
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    StrictBool,
    StringConstraints,
    ValidationError,
)

from opserve.problems import StartError
from opserve.settings import Settings, Size
from opserve_kernels.errors import quote

logger = logging.getLogger(__name__)

MAX_NAME = 128


class Team(NamedTuple):
    name: str  # for the log and the metrics
    owner: str  # who its workspaces and stored ops belong to, even once its key has changed
    workspace_bytes: int | None = None
    is_admin: bool = False


NO_TEAM = Team("", "")  # a caller with no key


def owner_named(name: str) -> str:
    """The `Team.owner` of a team in --keys-file."""
    return f"team {name}"


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError('expected a size, such as "4GiB"')
    return value


class _TeamTable(BaseModel):
    model_config = ConfigDict(extra="forbid")

    key: Annotated[str, StringConstraints(strict=True, strip_whitespace=True, min_length=1)]
    workspace_bytes: Annotated[Size, BeforeValidator(_not_boolean)] | None = None
    admin: StrictBool = False


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


class Teams:
    """Finds a key's team. Lookups use digests, so their timing reveals nothing about a key."""

    def __init__(self, settings: Settings) -> None:
        self._file = settings.keys_file
        digests = (_digest(key.get_secret_value().encode()) for key in settings.api_keys)
        self._unnamed = {
            digest: Team(f"(key {place})", digest.hex())
            for place, digest in enumerate(dict.fromkeys(digests), 1)
        }
        try:
            self.by_digest = self._read()
        except ValueError as error:
            raise StartError(f"--keys-file {self._file}: {error}") from None

    def find(self, key: bytes) -> Team | None:
        return self.by_digest.get(_digest(key))

    def all(self) -> list[Team]:
        return list(self.by_digest.values()) or [NO_TEAM]

    def reload(self) -> None:
        try:
            self.by_digest = self._read()
        except ValueError as error:
            logger.error("--keys-file %s: %s; the keys stay as they were", self._file, error)
        else:
            logger.info("read %s again; teams: %d", self._file, len(self.by_digest))

    def _read(self) -> dict[bytes, Team]:
        named = _read_file(self._file) if self._file else {}
        if taken := {t.name for t in named.values()} & {t.name for t in self._unnamed.values()}:
            raise ValueError(f"{quote(taken.pop())} is the name of one of OPSERVE_API_KEYS")
        return self._unnamed | named


def _read_file(path: Path) -> dict[bytes, Team]:
    """Read a keys file. Raises ValueError, whose message never quotes a key."""
    teams: dict[bytes, Team] = {}
    for name, table in _read_toml(path).items():
        entry = _parse_entry(name, table)
        digest = _digest(entry.key.encode())
        if other := teams.get(digest):
            raise ValueError(f"the teams {quote(other.name)} and {quote(name)} have the same key")
        quota = None if entry.workspace_bytes is None else int(entry.workspace_bytes)
        teams[digest] = Team(name, owner_named(name), quota, entry.admin)
    if not teams:
        raise ValueError('expected a team, such as [search] with key = "..." on the next line')
    return teams


def _read_toml(path: Path) -> dict[str, object]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise ValueError(f"it cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise ValueError("expected text in UTF-8; save it again in that encoding") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"expected TOML: {error}") from None


def _parse_entry(name: str, table: object) -> _TeamTable:
    if not isinstance(table, dict):
        raise ValueError("expected every setting to follow a team's name, such as [search]")
    if not 0 < len(name) <= MAX_NAME:
        raise ValueError(f"expected a team's name of 1 to {MAX_NAME} characters, got {quote(name)}")
    if "key" not in table and any(isinstance(value, dict) for value in table.values()):
        raise ValueError(f'team {quote(name)}: a name with a dot needs quotes, as in ["a.b"]')
    try:
        entry = _TeamTable.model_validate(table)
    except ValidationError as invalid:
        error = invalid.errors()[-1]  # a misspelt field comes after the one that is then missing
        message = error["msg"].removeprefix("Value error, ")
        if error["type"] == "extra_forbidden":
            message = f"expected only {', '.join(_TeamTable.model_fields)}"
        raise ValueError(f"team {quote(name)}: {quote(error['loc'][0])}: {message}") from None
    if not entry.key.isprintable():
        raise ValueError(f"team {quote(name)}: expected a key of printable characters")
    return entry
