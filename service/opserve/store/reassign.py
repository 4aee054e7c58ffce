"""Give one owner's stored ops to another."""

import secrets
from collections.abc import Callable
from typing import TypeVar

from opserve.store.records import Hold, Kept, Ledger, Owned, Record, seal
from opserve.store.store import Store
from opserve.teams import Team

T = TypeVar("T", bound=Owned)


async def reassign_ops(store: Store, is_old: Callable[[str, Owned], bool], new: Team) -> list[str]:
    """Give `new` every version that `is_old` picks by its name, and every hold by its workspace.

    Returns the names of the ops. Each record changes at once, so after a crash a second call does
    the rest. No limit applies, since nothing grows.
    """
    names: list[str] = []
    salt_if_none = secrets.token_hex(16)

    def given(name: str, owned: T) -> T:
        changed: dict[str, object] = {}
        if is_old(name, owned):
            # With the same salt, the versions that had one seal still have one.
            salt = owned.maker.partition(":")[0] if owned.maker else salt_if_none
            changed = {"maker": seal(new.owner, salt), "team": new.name}
        if isinstance(owned, Kept):
            changed["inner"] = [given(entry.name, entry) for entry in owned.inner]
        if isinstance(owned, Record):
            changed["earlier"] = [given(name, kept) for kept in owned.earlier]
        if isinstance(owned, Hold):
            changed["versions"] = [given(kept.name, kept) for kept in owned.versions]
        return owned.model_copy(update=changed)

    def decide(now: Ledger) -> Ledger:
        records = {name: given(name, record) for name, record in now.records.items()}
        names.extend(name for name, old in now.records.items() if old.maker != records[name].maker)
        return Ledger(records, {key: given(key, hold) for key, hold in now.holds.items()})

    await store.change(lambda shelf: shelf.change(decide))
    return names
