"""Which versions a team may see. To see one is to call it, and to read its weights."""

from opserve.problems import ProblemError, invalid
from opserve.store.records import Entry, Kept, Ledger, may_change_any_op
from opserve.teams import Team


def can_see(team: Team, entry: Entry) -> bool:
    return entry.share or entry.can_be_changed_by(team)


def visible_entries(ledger: Ledger, team: Team) -> list[Entry]:
    """A team sees its own versions, and those of other teams that were stored as shared.

    It sees one of those only while its op is still shared. If that op has been deleted, it must be
    inside an op that the team sees. What the team's workspaces hold, it sees in any case.
    """
    if may_change_any_op(team):
        return ledger.entries()

    named = [
        kept
        for kept in ledger.kept()
        if kept.is_made_by(team) or (kept.share and _is_shared_now(ledger, kept, if_deleted=False))
    ]
    held = [k for hold in ledger.holds.values() if hold.is_made_by(team) for k in hold.versions]
    reached = {
        id(e) for kept in named for e in kept.inner if _is_shared_now(ledger, e, if_deleted=True)
    }
    reached.update(id(entry) for kept in held for entry in kept.inner)
    chosen = set(map(id, [*named, *held]))
    return [
        entry
        for entry in ledger.entries()
        if id(entry) in chosen
        or entry.is_made_by(team)
        or (
            entry.share
            and (id(entry) in reached or _is_shared_now(ledger, entry, if_deleted=False))
        )
    ]


def check_can_share(
    new: Kept, base: Kept | None, team: Team, ledger: Ledger, *, is_asked: bool
) -> None:
    """Calls to an op, and its gradients, reveal the weights of the ops inside it. So sharing it
    with a private one inside takes that one's owner, and `share=true` in so many words."""
    if new.is_share_borrowed and not (base and base.share):
        raise invalid(
            f"{new.name}: it is shared only because its base was, so every key could read this "
            "version's weights; give share=true to allow that, or share=false"
        )
    shared = [k for k in ledger.kept() if k.share and _is_shared_now(ledger, k, if_deleted=False)]
    revealed = {key for kept in [*shared, base] if kept and kept.share for key in kept.needs}
    for entry in [*new.inner, *filter(None, [base])]:
        if entry.id in revealed or (entry.share and _is_shared_now(ledger, entry, if_deleted=True)):
            continue
        if not entry.can_be_changed_by(team):
            cause = f"it uses {entry.spelling}, which its team no longer shares; give share=false"
            raise ProblemError("forbidden", f"{new.name}: {cause}")
        is_own_base = entry is base and (entry.is_made_by(team) or entry.name == new.name)
        if not (is_asked or is_own_base):
            raise invalid(
                f"{new.name}: this version would be shared, and would reveal {entry.spelling}, "
                "which is private; give share=true to allow that, or share=false"
            )


def _is_shared_now(ledger: Ledger, entry: Entry, *, if_deleted: bool) -> bool:
    record = ledger.records.get(entry.name)
    # An op keeps one seal until it is deleted.
    return record.share if record and record.maker == entry.maker else if_deleted
