"""Which workspaces count against each team, over all workers."""

from collections.abc import Sequence


class Ledger:
    """The workspaces that count against each owner.

    It may still list some that have expired or been lost. Those are looked for only when an owner
    reaches the limit, so that no worker has to report them.
    """

    def __init__(self) -> None:
        self._by_owner: dict[str, set[str]] = {}

    def claim(self, owner: str, workspace: str, limit: int) -> list[str] | None:
        counted = self._by_owner.setdefault(owner, set())
        if len(counted) >= limit:
            return list(counted)
        counted.add(workspace)
        return None

    def release(self, owner: str, workspaces: Sequence[str]) -> None:
        self._by_owner.get(owner, set()).difference_update(workspaces)
