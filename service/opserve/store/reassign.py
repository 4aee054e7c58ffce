"""Give one owner's stored ops to another."""

from collections.abc import Callable
from typing import TypeVar

from opserve.store.records import Hold, Kept, Ledger, Owned, Record, seal
from opserve.store.store import Store
from opserve.teams import Team

T = TypeVar("T", bound=Owned)


async def reassign_ops(store: Store, is_old: Callable[[Owned], bool], new: Team) -> list[str]:
    """Give `new` every version that `is_old` picks, and what those owners' workspaces hold.

    Returns the names of the ops. Each record changes at once, so after a crash a second call does
    the rest. No limit applies, since nothing grows.
    """
    names: list[str] = []

    def given(owned: T) -> T:
        changed: dict[str, object] = {}
        if owned.maker is not None and is_old(owned):
            # With the same salt, the versions that had one seal still have one.
            changed = {"maker": seal(new.owner, owned.maker.partition(":")[0]), "team": new.name}
        if isinstance(owned, Kept):
            changed["inner"] = [given(entry) for entry in owned.inner]
        if isinstance(owned, Record):
            changed["earlier"] = [given(kept) for kept in owned.earlier]
        if isinstance(owned, Hold):
            changed["versions"] = [given(kept) for kept in owned.versions]
        return owned.model_copy(update=changed)

    def decide(now: Ledger) -> Ledger:
        records = {name: given(record) for name, record in now.records.items()}
        names.extend(name for name, old in now.records.items() if old.maker != records[name].maker)
        return Ledger(records, {key: given(hold) for key, hold in now.holds.items()})

    await store.change(lambda shelf: shelf.change(decide))
    return names
