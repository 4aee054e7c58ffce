"""A stored op's record: its current version, and who may change it."""

import hashlib
import hmac
import re
import secrets

from pydantic import BaseModel, PositiveInt

from opserve.problems import ProblemError, invalid
from opserve.store.versions import Id
from opserve.teams import Team
from opserve_kernels.errors import quote

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,63}")


class Record(BaseModel):
    name: str
    version: PositiveInt
    id: Id
    needs: dict[Id, int]  # the same as its `Version.needs`
    maker: str | None  # from `seal`; None if it was made with no key
    source: str | None = None  # the SHA-256 of the file, if --op gave it
    batch: bool = False  # the rows of its first axis are independent

    def can_be_changed_by(self, team: Team) -> bool:
        salt = (self.maker or "").partition(":")[0]
        is_maker = hmac.compare_digest(seal(team.owner, salt), self.maker or "")
        return is_maker or may_change_any_op(team)

    def check_can_change(self, team: Team) -> None:
        if not self.can_be_changed_by(team):
            cause = "only the API key that made it, or an admin's, may replace or delete it"
            raise ProblemError("forbidden", f"{self.name}: {cause}")


def may_change_any_op(team: Team) -> bool:
    """An admin may, and so may anyone while keys are off."""
    return team.is_admin or not team.owner


def seal(owner: str, salt: str | None = None) -> str:
    """Hash an owner with a salt for storage. It may be a key's plain hash, open to guessing."""
    salt = secrets.token_hex(16) if salt is None else salt
    return f"{salt}:{hmac.digest(salt.encode(), owner.encode(), 'sha256').hex()}"


def check_op_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise invalid(
            "name: expected up to 64 letters, digits, '_', '-' and '.', starting with a letter, "
            f"got {quote(name)}"
        )


def file_name(name: str) -> str:
    """A record's file name. It includes a hash, for file systems that ignore case."""
    return f"{name.lower()}-{hashlib.sha256(name.encode()).hexdigest()[:16]}.json"
