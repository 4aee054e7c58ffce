"""The ops that a service has at one moment. A request reads one snapshot from start to end."""

import re
from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any

from opserve.problems import ProblemError, invalid
from opserve.store.records import Record
from opserve.store.versions import Version
from opserve_kernels.errors import quote, unknown_name
from opserve_kernels.ops.record import Op
from opserve_kernels.ops.registry import Registry

_NUMBERS = count()
_FINGERPRINT = re.compile("[0-9a-f]{16}")


class Snapshot:
    def __init__(
        self, builtin: Registry, records: Mapping[str, Record], versions: Mapping[str, Version]
    ) -> None:
        self.number = next(_NUMBERS)  # for caches, which should not keep old versions alive
        self.records = records  # those of damaged ops too
        self.versions = versions
        self.ops = builtin.with_models(version.op for version in versions.values())
        self.needs = {version_id for record in records.values() for version_id in record.needs}

    def version_of(self, spelling: str) -> Version | None:
        """The stored op that a name such as `minilm`, `minilm@3` or `minilm_grad` would use."""
        name = spelling.partition("@")[0]
        if name not in self.versions and (op := self.ops.get(name)) and op.derived_from:
            version = self.versions.get(op.derived_from.name)
            return version if version and version.op is op.derived_from else None
        return self.versions.get(name)

    def versions_of(self, spellings: Iterable[str]) -> list[Version]:
        return list(dict.fromkeys(filter(None, map(self.version_of, spellings))))

    def number_of(self, name: str) -> int:
        """An op's version number. A built-in op has only version 1."""
        version = self.version_of(name)
        return self.records[version.op.name].version if version else 1

    def plain_name(self, spelling: str) -> str:
        """A name without its `@version` or `@fingerprint`, which must be the current one."""
        name, at, pin = spelling.partition("@")
        if _FINGERPRINT.fullmatch(pin) and (version := self.version_of(name)):
            if pin != version.fingerprint:
                raise ProblemError(
                    "version_conflict",
                    f"{name}: the op has the fingerprint {version.fingerprint}, so its definition "
                    f"or weights are not those of {quote(spelling)}",
                    {"op": name, "version": self.number_of(name), "last_request_id": None},
                )
        elif at and name in self.ops:
            check_version(spelling, self.number_of(name))
        return name

    def with_plain_names(self, nodes: list[Any]) -> list[Any]:
        """Apply `plain_name` to the ops that a request names.

        Malformed ones are left to validation.
        """
        return [
            {**node, "op": self.plain_name(name)} if "@" in (name := op_named_by(node)) else node
            for node in nodes
        ]

    def find(self, spelling: str) -> Op:
        if (op := self.ops.get(self.plain_name(spelling))) is None:
            if (name := spelling.partition("@")[0]) in self.records:
                cause = "is damaged, or needs a plug-in that is not loaded; the log has the cause"
                raise ProblemError("unknown_op", f"the stored op {name} {cause}")
            raise ProblemError("unknown_op", unknown_name("op", spelling, self.ops))
        return op


def check_version(spelling: str, current: int) -> None:
    name, at, wanted = spelling.partition("@")
    if at and not (wanted.isascii() and wanted.isdigit()):
        raise invalid(f"{name}: expected a version's number after @, got {quote(spelling)}")
    if at and wanted.lstrip("0") != str(current):
        raise ProblemError(
            "version_conflict",
            f"{name}: the op is at version {current}, got {quote(spelling)}",
            {"op": name, "version": current, "last_request_id": None},
        )


def op_named_by(node: Any) -> str:
    name = node.get("op") if isinstance(node, dict) else None
    return name if isinstance(name, str) else ""
