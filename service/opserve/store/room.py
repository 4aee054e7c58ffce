"""Count stored ops and bytes by team, and keep some of each limit for every team.

As for workspaces, half of a limit is divided equally among the teams, and no team may take
another's part. The other half goes to whoever asks first.
"""

import logging
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import chain

from opserve.problems import ProblemError
from opserve.settings import Settings
from opserve.store.records import Kept, Ledger, Owned, Record
from opserve.teams import Teams

logger = logging.getLogger(__name__)

# Counted for a version's record, so that none is free: for itself, and for each op inside it.
VERSION_BYTES, INNER_BYTES = 4096, 512

Place = tuple[str, int]  # a name, and an index among its earlier versions


class Room:
    """Amounts are by `Team.owner`, with "" for what belongs to no present team. Methods block."""

    def __init__(self, settings: Settings, teams: Teams) -> None:
        self._settings = settings
        self._teams = teams
        # What else counts towards --max-stored-bytes. It is called on a thread.
        self.other_bytes: Callable[[], Mapping[str, int]] = dict

    def owner_of(self, owned: Owned) -> str:
        return next((team.owner for team in self._teams.all() if owned.is_made_by(team)), "")

    def bytes_by_owner(self, ledger: Ledger) -> Counter[str]:
        return self._bytes_of_ops(ledger) + Counter(self.other_bytes())

    def spare_bytes(self, ledger: Ledger) -> int:
        return max(0, self._settings.stored_bytes - self.bytes_by_owner(ledger).total())

    def _bytes_of_ops(self, ledger: Ledger) -> Counter[str]:
        """A folder counts once: for its uploader while that keeps it, then for a user."""
        named = [k for r in ledger.records.values() for k in chain([r], r.earlier)]
        users: list[tuple[Owned, Kept]] = [(kept, kept) for kept in named]
        users += [(hold, kept) for hold in ledger.holds.values() for kept in hold.versions]
        owners = {maker: self.owner_of(u) for maker, u in {u.maker: u for u, _ in users}.items()}
        held: Counter[str] = Counter()
        payers: dict[str, tuple[str, int]] = {}
        for user, kept in reversed(users):
            held[owners[user.maker]] += VERSION_BYTES + INNER_BYTES * len(kept.inner)
            payers.update({key: (owners[user.maker], size) for key, size in kept.needs.items()})
        for kept in named:
            if kept.is_upload and kept.id in payers:
                payers[kept.id] = owners[kept.maker], payers[kept.id][1]
        for owner, size in payers.values():
            held[owner] += size
        return held

    def _most_for(self, owner: str, held: Counter[str], limit: int) -> int:
        """The most that an owner may hold, given what the others do."""
        free = limit - held.total() + held[owner]
        if not owner:
            return free
        teams = self._teams.all()
        part = limit // 2 // len(teams)
        kept = sum(max(0, part - held[team.owner]) for team in teams if team.owner != owner)
        return min(free, max(part, free - kept))

    def check_one_more_op(self, subject: str, ledger: Ledger, owner: str) -> None:
        held = Counter(map(self.owner_of, ledger.records.values()))
        limit = self._settings.max_stored_ops
        if held.total() >= limit:
            expected = f"at most {limit} stored ops (--max-stored-ops)"
        elif held[owner] >= (most := self._most_for(owner, held, limit)):
            expected = f"at most {most} stored ops of this team ({_rest('ops')})"
        else:
            return
        detail = f"{subject}: expected {expected}, and this would be one more; delete one first"
        raise ProblemError("out_of_memory", detail)

    def fit(
        self,
        subject: str,
        before: Ledger,
        after: Ledger,
        owner: str,
        reserved: int = 0,
        *,
        may_drop: bool = True,
    ) -> Ledger:
        """Drop the earlier versions that must go for an owner's change to fit.

        If it would not fit even without them all, this raises a 507. A change that takes no more
        room always fits, so that a service that is over its limit can still roll back.
        `reserved` is the part of the owner's `other_bytes` that belongs to this change.
        """
        limit, other = self._settings.stored_bytes, Counter(self.other_bytes())
        was = self._bytes_of_ops(before) + other - Counter({owner: reserved})

        def held_in(ledger: Ledger) -> Counter[str]:
            return self._bytes_of_ops(ledger) + other

        def fits(ledger: Ledger) -> bool:
            held = held_in(ledger)
            is_no_more = held[owner] <= was[owner] and held.total() <= was.total()
            return is_no_more or held[owner] <= self._most_for(owner, held, limit)

        if fits(after):
            return after
        if not may_drop:
            raise self._refusal(subject, owner, held_in(after))
        # The owner's own go first.
        places = sorted(_places(after), key=lambda at: self.owner_of(after.records[at[0]]) != owner)
        if not fits(least := _without(after, places)):
            raise self._refusal(subject, owner, held_in(least))
        return _dropping(subject, after, places, fits)

    def check_pins(self, before: Ledger, after: Ledger, owner: str) -> None:
        """A pin costs nothing until the version's op drops it, and it is then too late to refuse.

        So once a team's workspaces alone keep some version, it may pin only what it could store.
        """
        holds = {key: hold for key, hold in before.holds.items() if self.owner_of(hold) == owner}
        if not owner or Ledger({}, holds).needs() <= Ledger(before.records, {}).needs():
            return
        own = Ledger(
            {name: each for name, each in after.records.items() if self.owner_of(each) == owner},
            {key: each for key, each in after.holds.items() if self.owner_of(each) == owner},
        )
        most = self._most_for(owner, Counter(), self._settings.stored_bytes)
        if (needed := self.bytes_by_owner(own)[owner]) > most:
            raise ProblemError(
                "out_of_memory",
                f"workspace: expected this team to store or pin at most {most} bytes "
                f"({_rest('bytes')}), but it would need {needed}; delete a workspace that pins "
                "old versions",
            )

    def free_disk(self, subject: str, ledger: Ledger, owner: str, nbytes: int) -> Ledger:
        """Drop an owner's earlier versions to free this much of a full disk, or none if they
        would not."""
        most = self._bytes_of_ops(ledger).total() - nbytes

        def fits(trimmed: Ledger) -> bool:
            return self._bytes_of_ops(trimmed).total() <= most

        places = [at for at in _places(ledger) if self.owner_of(ledger.records[at[0]]) == owner]
        return (
            _dropping(subject, ledger, places, fits) if fits(_without(ledger, places)) else ledger
        )

    def _refusal(self, subject: str, owner: str, held: Counter[str]) -> ProblemError:
        limit = self._settings.stored_bytes
        if held.total() > limit:
            cause = (
                f"expected all that is stored to hold at most {limit} bytes (--max-stored-bytes), "
                f"but it would hold {held.total()}"
            )
        else:
            cause = (
                f"expected this team to store at most {self._most_for(owner, held, limit)} bytes "
                f"({_rest('bytes')}), but it would store {held[owner]}"
            )
        return ProblemError("out_of_memory", f"{subject}: {cause}")


def _rest(unit: str) -> str:
    return f"the rest of --max-stored-{unit} is in use, or kept for the other teams"


def _places(ledger: Ledger) -> list[Place]:
    """Of all the earlier versions, from the oldest."""
    places = [(r.name, age) for r in ledger.records.values() for age in range(len(r.earlier))]
    return sorted(places, key=lambda place: -place[1])


def _dropping(
    subject: str, ledger: Ledger, places: list[Place], fits: Callable[[Ledger], bool]
) -> Ledger:
    """Drop the first few of these versions. The ledger must fit without them all."""
    count = bisect_left(range(len(places)), True, key=lambda n: fits(_without(ledger, places[:n])))
    dropped = set(places[:count])
    for place in reversed(places[:count]):  # some of those freed too little to matter
        if fits(_without(ledger, dropped - {place})):
            dropped.remove(place)
    for name, age in sorted(dropped):
        logger.info("%s is dropped for %s", ledger.records[name].earlier[age].spelling, subject)
    return _without(ledger, dropped)


def _without(ledger: Ledger, places: Iterable[Place]) -> Ledger:
    dropped = set(places)

    def trimmed(record: Record) -> Record:
        earlier = [k for age, k in enumerate(record.earlier) if (record.name, age) not in dropped]
        is_whole = len(earlier) == len(record.earlier)
        return record if is_whole else record.model_copy(update={"earlier": earlier})

    return ledger._replace(records={name: trimmed(r) for name, r in ledger.records.items()})
