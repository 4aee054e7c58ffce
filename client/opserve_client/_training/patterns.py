"""Choose weights by name."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from opserve_client._errors import invalid
from opserve_client.wire.message import quote

Names = str | Iterable[str]


class Patterns:
    """A list of names or shell-style patterns, which tracks the ones that have not matched yet."""

    def __init__(self, argument: str, given: Names) -> None:
        self._argument = argument
        self._patterns = (
            list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        )
        if wrong := [pattern for pattern in self._patterns if not isinstance(pattern, str)]:
            raise invalid(f"{argument}: expected names or patterns, got {quote(wrong[0])}")
        self._unmatched = dict.fromkeys(self._patterns)
        self._offered: dict[str, None] = {}

    def match(self, name: str, op: str | None = None, *, exactly: bool = False) -> bool:
        """Whether a weight matches. A stored op's weight matches as `name` or as `op/name`."""
        spellings = [name] if op is None else [name, f"{op}/{name}"]
        self._offered[name] = None
        matching = [
            pattern
            for pattern in self._patterns
            if pattern in spellings
            or (not exactly and any(fnmatchcase(each, pattern) for each in spellings))
        ]
        for pattern in matching:
            self._unmatched.pop(pattern, None)
        return bool(matching)

    def check_all_matched(self, candidates: str) -> None:
        """Refuse a pattern that matched nothing, since a typo would train the wrong weights."""
        for pattern in self._unmatched:
            raise invalid(
                f"{self._argument}: expected a name or pattern of {candidates}, "
                f"{quote(list(self._offered))}, got {quote(pattern)}"
            )
