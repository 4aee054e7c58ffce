"""A front end's stored ops: which versions are current, and which its calls still use."""

import asyncio
import contextlib
import errno
import logging
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Coroutine, Iterator
from pathlib import Path
from typing import Any, TypeVar

from opserve.memory import Lease
from opserve.problems import ProblemError, StartError
from opserve.settings import Settings
from opserve.state.durable import UnsyncedError
from opserve.state.folder import StateFolder
from opserve.store.records import Ledger
from opserve.store.room import Room
from opserve.store.shelf import Contents, Shelf
from opserve.store.snapshot import Snapshot
from opserve.teams import NO_TEAM, Team, Teams
from opserve_kernels.ops.registry import Registry

logger = logging.getLogger(__name__)

T = TypeVar("T")

POLL_SECONDS = 1  # how often an idle front end checks for versions that another has replaced


class DiskFullError(ProblemError):
    pass


@contextlib.contextmanager
def disk_errors() -> Iterator[None]:
    try:
        yield
    except UnsyncedError as error:
        logger.error("a change to the stored ops is not durable: %s", error)
        raise error.problem() from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            detail = f"the disk has no room for this op ({error.strerror}); nothing was changed"
            raise DiskFullError("out_of_memory", detail) from None
        logger.error("the stored ops' folder cannot be used: %s", error)
        detail = f"the stored ops' folder cannot be used just now: {error.strerror}"
        raise ProblemError("unavailable", detail) from None


class Store:
    def __init__(self, settings: Settings, builtin: Registry, teams: Teams) -> None:
        self.settings = settings
        self.room = Room(settings, teams)
        self.contents = Contents()
        self.builtin = Snapshot(builtin, self.contents, NO_TEAM)
        self._views: dict[Team, Snapshot] = {}
        self._needs: set[str] = set()
        self._is_shared = settings.ray_address is not None
        self._may_hold_teams = settings.needs_keys or settings.allow_anonymous
        self._is_barred = False  # it has no keys, and another front end has stored a team's op
        self._shelf: Shelf | None = None
        self._turn = asyncio.Lock()  # one thread at a time uses the shelf
        self._calls: Counter[str] = Counter()  # how many calls use each version, by its id
        self._tasks: set[asyncio.Task[Any]] = set()

    async def start(self) -> None:
        if (path := self.settings.state_dir) is None:
            return

        def open_shelf() -> tuple[Shelf, Contents]:
            shelf = self._shelf_in(StateFolder(path, is_shared=self._is_shared))
            return shelf, shelf.open()

        try:
            self._shelf, contents = await asyncio.to_thread(open_shelf)
        except OSError as error:
            raise StartError(f"--state-dir: cannot use {path}: {error.strerror}") from None
        self._adopt(contents)
        if self._is_shared:
            self._spawn(self._poll())

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._shelf and self._shelf.state.is_temporary:
            self._shelf.state.close()

    def view(self, team: Team) -> Snapshot:
        """What a team sees, as far as this front end has heard."""
        if self._is_barred:
            return self.builtin
        if team not in self._views:
            self._views[team] = Snapshot(self.builtin.ops, self.contents, team)
        return self._views[team]

    async def refresh(self) -> None:
        """Learn of every change that any front end had acknowledged before this call."""
        if self._is_shared and self._shelf:
            with disk_errors():
                stamp = await asyncio.to_thread(self._shelf.read_stamp)
            if stamp != self.contents.stamp:
                await self._in_turn(self._read_if_changed)
        if self._is_barred:
            detail = "the state folder holds teams' ops, and this front end has no API keys"
            raise ProblemError("forbidden", detail)

    async def latest(self, team: Team) -> Snapshot:
        await self.refresh()
        return self.view(team)

    async def pin(self, lease: Lease, names: Collection[str], team: Team) -> Snapshot:
        """A snapshot for a call. The stored ops that it names keep their files until it ends."""
        builtin, stored = self.builtin.ops, self.contents.records
        if all(
            n in builtin and n not in stored and n.removesuffix("_grad") not in stored
            for n in names
        ):
            return self.builtin
        snapshot = await self.latest(team)
        self.use(lease, snapshot.needs(snapshot.used_by(names)))
        return snapshot

    async def new_folder(self, lease: Lease) -> Path:
        """Make a new version's folder. It is removed after the call unless a record needs it."""
        version_id = secrets.token_hex(16)
        self.use(lease, [version_id])
        return await self._in_turn(lambda shelf: shelf.new_folder(version_id), lease)

    async def change(
        self, change: Callable[[Shelf], Contents], lease: Lease | None = None
    ) -> Contents:
        """Make a change. Packed weights then give up any room that it needs."""

        def work(shelf: Shelf) -> Contents:
            contents = change(shelf)
            with contextlib.suppress(OSError):
                shelf.leave_for_packing(self.room.spare_bytes(contents.ledger))
            return contents

        return await self._in_turn(work, lease)

    async def make_room(self, subject: str, owner: str, reserved: int, *, may_drop: bool) -> None:
        """Make room for bytes that `room.other_bytes` has just begun to count, or raise a 507.

        Since they are reserved first, two front ends cannot both take the last bytes.
        """

        def decide(now: Ledger) -> Ledger:
            return self.room.fit(subject, now, now, owner, reserved, may_drop=may_drop)

        await self.change(lambda shelf: shelf.change(decide))

    async def _in_turn(self, work: Callable[[Shelf], T], lease: Lease | None = None) -> T:
        """Run work on the shelf in a thread, and adopt any `Contents` that it returns.

        The work continues if its caller is cancelled, or the disk and this process could disagree.
        """

        async def take_turn() -> T:
            async with self._turn:
                with disk_errors():
                    try:
                        result = await asyncio.to_thread(lambda: work(self._opened_shelf()))
                    except OSError:  # some of its files may have been written
                        self._adopt(await asyncio.to_thread(lambda: self._opened_shelf().read()))
                        raise
                if isinstance(result, Contents):
                    self._adopt(result)
                return result

        task = self._spawn(take_turn())
        if lease:
            lease.hold()
            task.add_done_callback(lambda _: lease.release())
        return await asyncio.shield(task)

    def _shelf_in(self, state: StateFolder) -> Shelf:
        return Shelf(state, self.builtin.ops, self.settings.recipes)

    def _opened_shelf(self) -> Shelf:
        """With no --state-dir, nothing is written until the first op is stored."""
        self._shelf = self._shelf or self._shelf_in(StateFolder.temporary())
        return self._shelf

    def _read_if_changed(self, shelf: Shelf) -> Contents | None:
        return None if shelf.read_stamp() == self.contents.stamp else shelf.read()

    def _adopt(self, contents: Contents) -> None:
        if contents != self.contents:
            self.contents, self._needs, self._views = contents, contents.ledger.needs(), {}
            makers = (kept.maker for kept in contents.ledger.kept())
            self._is_barred = not self._may_hold_teams and any(makers)
        self._spawn(self.let_go_of_unused())

    def use(self, lease: Lease, ids: Collection[str]) -> None:
        """Keep some versions of the latest snapshot on disk until a call ends."""

        def end() -> None:
            self._calls.subtract(ids)
            ended = {key for key in ids if not self._calls[key]}
            for key in ended:
                del self._calls[key]
            if not ended <= self._needs:
                self._spawn(self.let_go_of_unused())

        self._calls.update(ids)
        lease.on_release(end)

    async def let_go_of_unused(self) -> None:
        async with self._turn:
            shelf = self._shelf
            if shelf and (unused := shelf.held - self._needs - self._calls.keys()):
                with contextlib.suppress(ProblemError), disk_errors():
                    await asyncio.to_thread(shelf.let_go, unused)

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            with contextlib.suppress(ProblemError):
                await self.refresh()

    def _spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
