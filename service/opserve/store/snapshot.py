"""The ops that one team has at one moment. A request reads one snapshot from start to end.

A request spells an op as `m`, `m@3`, `m@FINGERPRINT` or `m_grad@3`. Once resolved, the current
version has the plain name, and an earlier one a name such as `m@3`, whose gradient is `m@3_grad`.
"""

import re
from collections.abc import Iterable
from itertools import count
from typing import Any

from opserve.problems import ProblemError, invalid
from opserve.state.versions import Version, registry_with
from opserve.store.records import Entry, Kept
from opserve.store.sharing import can_see, visible_entries
from opserve.store.shelf import Contents
from opserve.teams import Team
from opserve_kernels.errors import listed, quote, unknown_name
from opserve_kernels.ops.record import Op
from opserve_kernels.ops.registry import Registry

_NUMBERS = count()
_FINGERPRINT = re.compile("[0-9a-f]{16}")
_PIN = re.compile("@[0-9a-f]+")


class Snapshot:
    def __init__(self, builtin: Registry, contents: Contents, team: Team) -> None:
        self.number = next(_NUMBERS)  # for caches, which should not keep old versions alive
        self._contents = contents
        # Those of damaged ops too.
        self.current = {n: r for n, r in contents.records.items() if can_see(team, r)}
        self._history: dict[str, dict[str, Entry]] = {name: {} for name in self.current}
        self.records: dict[str, Entry] = {}  # by resolved name, as `versions` are
        self.versions: dict[str, Version] = {}
        for entry in sorted(visible_entries(contents.ledger, team), key=lambda e: e.version):
            if (version := contents.loaded.get(entry.id)) is None:
                continue
            if entry.formulas is None:
                entry = entry.completed(version)
            record = self.current.get(entry.name)
            key = entry.name if record and record.version == entry.version else entry.spelling
            self._history.setdefault(entry.name, {})[key] = entry
            if key == entry.name or entry.describes(version):
                self.records[key], self.versions[key] = entry, version
        self.ops = registry_with(builtin, self.versions)

    def key_of(self, resolved: str) -> str | None:
        """The stored op that a resolved name stands for, or whose gradient it is."""
        if resolved in self.versions:
            return resolved
        stem = resolved.removesuffix("_grad")
        return stem if stem in self.versions and resolved in self.ops else None

    def keys_of(self, resolved: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(filter(None, map(self.key_of, resolved))))

    def used_by(self, spellings: Iterable[str]) -> list[str]:
        """The stored ops that these would use. Bad spellings are left for `find` to report."""
        return self.keys_of(filter(None, map(self._resolved, spellings)))

    def needs(self, keys: Iterable[str]) -> set[str]:
        return {version_id for key in keys for version_id in self.versions[key].needs}

    def kept(self, key: str) -> Kept:
        """A version, as another op's record or a workspace's hold would keep it."""
        entry = self._entry(key)
        if isinstance(entry, Kept):
            return entry.alone()
        return Kept.of(entry, self._contents.loaded[entry.id], self._contents.ledger.entries())

    def _entry(self, key: str) -> Entry:
        return self._history[key.partition("@")[0]][key]

    def history(self, name: str) -> list[int]:
        """The numbers of a name's kept versions, from the oldest."""
        return [entry.version for entry in self._history.get(name, {}).values() if entry.version]

    def uses(self, key: str) -> list[str]:
        """The versions that a stored op's own nodes name, if this team may see them."""
        own = {(name.partition("@")[0], used.id) for name, used in self.versions[key].uses.items()}
        direct = (entry for entry in self.kept(key).inner if (entry.name, entry.id) in own)
        return [entry.spelling for entry in direct if self._resolved(entry.spelling)]

    def number_of(self, resolved: str) -> int:
        """An op's version number. A built-in op has only version 1."""
        return self.records[key].version if (key := self.key_of(resolved)) else 1

    def label(self, resolved: str) -> str | None:
        """A stored op as its replies name it, such as `m@3` or `m_grad@3`."""
        key = self.key_of(resolved)
        return key and f"{plain_name(resolved)}@{self.records[key].pin}"

    def _resolved(self, spelling: str, *, as_base: bool = False) -> str | None:
        name, at, pin = spelling.partition("@")
        if not at:
            return name
        stem = name if name in self._history else name.removesuffix("_grad")
        for key, entry in reversed(self._history.get(stem, {}).items()):
            if entry.has_pin(pin) and (as_base or entry.describes(self._contents.loaded[entry.id])):
                return key + name.removeprefix(stem)
        return None

    def resolve(self, spelling: str) -> str:
        """Raises a 409 for a version that is not kept. An unknown name is returned as it is."""
        if (resolved := self._resolved(spelling)) is not None:
            return resolved
        name, _, pin = spelling.partition("@")
        if name not in self.ops:
            return name
        _check_pin(spelling)
        if (key := self.key_of(name)) is None:
            if pin.lstrip("0") == "1":
                return name
            raise _conflict(name, 1, f"the op is at version 1, got {quote(spelling)}")
        if self._resolved(spelling, as_base=True):
            cause = "was stored with a plug-in that has since changed"
        else:
            cause = f"is not among those that are kept, {quote(self.history(key))}"
        entry = self.records[key]
        raise _conflict(name, entry.version, f"{_now_at(entry)}, and {quote(spelling)} {cause}")

    def with_resolved_names(self, nodes: list[Any]) -> list[Any]:
        """Resolve the ops that a request names. Malformed ones are left to validation."""
        return [
            {**node, "op": self.resolve(name)} if "@" in (name := op_named_by(node)) else node
            for node in nodes
        ]

    def find(self, spelling: str) -> Op:
        if (op := self.ops.get(self.resolve(spelling))) is None:
            if (name := spelling.partition("@")[0]) in self.current:
                cause = "is damaged, or needs a plug-in that is not loaded; the log has the cause"
                raise ProblemError("unknown_op", f"the stored op {name} {cause}")
            names = listed(sorted(self.current))
            stored = f"the stored ops are {names}" if names else "none is stored yet"
            advice = f"{stored}, and `opserve ops` or GET /ops lists those that are built in"
            raise ProblemError("unknown_op", unknown_name("op", spelling, self.ops, advice))
        return op

    def find_base(self, spelling: str) -> Kept:
        """The version whose files a PUT shares. A changed plug-in is no bar to that."""
        key = self._resolved(spelling, as_base=True) or ""
        if key not in self._history.get(key.partition("@")[0], {}):
            self.find(spelling)
            raise invalid(f"base: expected a stored op, got {quote(spelling)}")
        base, record = self.kept(key), self.current.get(self._entry(key).name)
        is_withdrawn = record and record.maker == base.maker and not record.share
        return base.model_copy(update={"share": False}) if is_withdrawn else base


def plain_name(resolved: str) -> str:
    return _PIN.sub("", resolved) if "@" in resolved else resolved


def check_is_current(spelling: str, current: Entry) -> None:
    name, at, pin = spelling.partition("@")
    if at and not current.has_pin(pin):
        _check_pin(spelling)
        raise _conflict(name, current.version, f"{_now_at(current)}, got {quote(spelling)}")


def _check_pin(spelling: str) -> None:
    name, _, pin = spelling.partition("@")
    if not ((pin.isascii() and pin.isdigit()) or _FINGERPRINT.fullmatch(pin)):
        expected = "expected a version's number or fingerprint after @"
        raise invalid(f"{name}: {expected}, got {quote(spelling)}")


def _now_at(entry: Entry) -> str:
    return f"the op is at version {entry.version}, with the fingerprint {entry.fingerprint}"


def _conflict(name: str, current: int, cause: str) -> ProblemError:
    members = {"op": name, "version": current, "last_request_id": None}
    return ProblemError("version_conflict", f"{name}: {cause}", members)


def op_named_by(node: Any) -> str:
    name = node.get("op") if isinstance(node, dict) else None
    return name if isinstance(name, str) else ""
