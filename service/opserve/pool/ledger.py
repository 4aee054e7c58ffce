"""Which workspaces count against each team, over all workers."""

import sys
from collections.abc import Sequence

NO_LIMIT = sys.maxsize


class WorkspaceLedger:
    """The workspaces that count against each owner.

    It may still list some that have expired or been lost. Those are looked for only when an owner
    reaches the limit, so that no worker has to report them.
    """

    def __init__(self, *, has_forgotten: bool = False) -> None:
        """One that has forgotten older workspaces answers each owner's first claim with []."""
        self._has_forgotten = has_forgotten
        self._recounted: set[str] = set()
        self._by_owner: dict[str, set[str]] = {}

    def claim(self, owner: str, workspace: str, limit: int) -> list[str] | None:
        if self._has_forgotten and limit < NO_LIMIT and owner not in self._recounted:
            self._recounted.add(owner)
            return []
        counted = self._by_owner.setdefault(owner, set())
        if len(counted) >= limit:
            return list(counted)
        counted.add(workspace)
        return None

    def release(self, owner: str, workspaces: Sequence[str]) -> None:
        self._by_owner.get(owner, set()).difference_update(workspaces)
