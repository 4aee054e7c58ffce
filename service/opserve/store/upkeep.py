"""Bring the records up to date at a start, with the plug-ins and --keep-versions of that start."""

import logging
from collections.abc import Mapping

from opserve.problems import ProblemError
from opserve.state.versions import Version
from opserve.store.records import Entry, Kept, Ledger, Record
from opserve.store.shelf import Contents, Shelf
from opserve.store.store import Store

logger = logging.getLogger(__name__)


async def bring_up_to_date(store: Store) -> None:
    def change(shelf: Shelf) -> Contents:
        keep = store.settings.keep_versions
        return shelf.change(lambda now: _up_to_date(now, store.contents.loaded, keep))

    if store.contents.ledger.needs():
        try:
            await store.change(change)
        except ProblemError as problem:  # a service on a full disk must start, to take a DELETE
            logger.warning("the stored ops' records stay as they were: %s", problem.detail)


def _up_to_date(ledger: Ledger, loaded: Mapping[str, Version], keep: int) -> Ledger:
    histories = {name: record.versions for name, record in ledger.records.items()}
    for name, versions in histories.items():
        now = versions[0]
        if (version := loaded.get(now.id)) and not now.describes(version):
            # It gives other answers than it did, and so no pin of it may still hold.
            told = {"fingerprint": version.fingerprint, "formulas": version.formulas}
            versions.insert(0, now.model_copy(update={"version": now.version + 1, **told}))
            logger.warning("%s is now %s, since a plug-in has changed", name, versions[0].spelling)
    known: list[Entry] = [*ledger.entries(), *(versions[0] for versions in histories.values())]

    def completed(kept: Kept) -> Kept:
        version = loaded.get(kept.id)
        is_new = kept.formulas is None or kept.version > ledger.records[kept.name].version
        return Kept.of(kept, version, [*known, *kept.inner]) if version and is_new else kept

    records = {
        name: Record.of_versions([*map(completed, versions[:keep])], ledger.records[name].source)
        for name, versions in histories.items()
    }
    return ledger._replace(records=records)
