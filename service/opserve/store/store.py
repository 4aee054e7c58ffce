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

from opserve.memory import Arena
from opserve.problems import ProblemError, StartError
from opserve.settings import Settings
from opserve.store.shelf import Contents, Shelf
from opserve.store.snapshot import Snapshot
from opserve.store.state import StateFolder
from opserve_kernels.ops.registry import Registry

logger = logging.getLogger(__name__)

T = TypeVar("T")

POLL_SECONDS = 1  # how often an idle front end checks for versions that another has replaced


@contextlib.contextmanager
def disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            detail = f"the disk has no room for this op ({error.strerror}); nothing was changed"
            raise ProblemError("out_of_memory", detail) from None
        logger.error("the stored ops' folder cannot be used: %s", error)
        detail = f"the stored ops' folder cannot be used just now: {error.strerror}"
        raise ProblemError("unavailable", detail) from None


class Store:
    def __init__(self, settings: Settings, builtin: Registry) -> None:
        self.settings = settings
        self.builtin = self.current = Snapshot(builtin, {}, {})
        self._is_shared = settings.ray_address is not None
        self._shelf: Shelf | None = None
        self._stamp = b""
        self._turn = asyncio.Lock()  # one thread at a time uses the shelf
        self._calls: Counter[str] = Counter()  # how many calls use each version, by its id
        self._tasks: set[asyncio.Task[Any]] = set()

    async def start(self) -> None:
        if (path := self.settings.state_dir) is None:
            return

        def open_shelf() -> tuple[Shelf, Contents]:
            shelf = Shelf(StateFolder(path, is_shared=self._is_shared), self.builtin.ops)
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

    async def latest(self) -> Snapshot:
        """A snapshot with every change that any front end had acknowledged before this call."""
        if self._is_shared and self._shelf:
            with disk_errors():
                stamp = await asyncio.to_thread(self._shelf.read_stamp)
            if stamp != self._stamp:
                await self._in_turn(self._read_if_changed)
        return self.current

    async def pin(self, arena: Arena, names: Collection[str]) -> Snapshot:
        """A snapshot for a call. The stored ops that it names keep their files until it ends."""
        builtin, stored = self.builtin.ops, self.current.versions
        if all(
            n in builtin and n not in stored and n.removesuffix("_grad") not in stored
            for n in names
        ):
            return self.builtin
        snapshot = await self.latest()
        self._use(arena, {key for version in snapshot.versions_of(names) for key in version.needs})
        return snapshot

    async def new_folder(self, arena: Arena) -> Path:
        """Make a new version's folder. It is removed after the call unless a record needs it."""
        version_id = secrets.token_hex(16)
        self._use(arena, [version_id])
        folder, _ = await self._in_turn(lambda shelf: shelf.new_folder(version_id), arena)
        return folder

    async def change(self, change: Callable[[Shelf], Contents], arena: Arena) -> Snapshot:
        """Make a change, and return the snapshot from just after it."""
        return (await self._in_turn(change, arena))[1]

    async def _in_turn(
        self, work: Callable[[Shelf], T], arena: Arena | None = None
    ) -> tuple[T, Snapshot]:
        """Run work on the shelf in a thread, and adopt any `Contents` that it returns.

        The work continues if its caller is cancelled, or the disk and this process could disagree.
        """

        async def take_turn() -> tuple[T, Snapshot]:
            async with self._turn:
                with disk_errors():
                    result = await asyncio.to_thread(lambda: work(self._opened_shelf()))
                if isinstance(result, Contents):
                    self._adopt(result)
                return result, self.current

        task = self._spawn(take_turn())
        if arena:
            arena.hold()
            task.add_done_callback(lambda _: arena.release())
        return await asyncio.shield(task)

    def _opened_shelf(self) -> Shelf:
        """With no --state-dir, nothing is written until the first op is stored."""
        self._shelf = self._shelf or Shelf(StateFolder.temporary(), self.builtin.ops)
        return self._shelf

    def _read_if_changed(self, shelf: Shelf) -> Contents | None:
        return None if shelf.read_stamp() == self._stamp else shelf.read()

    def _adopt(self, contents: Contents) -> None:
        self._stamp = contents.stamp
        self.current = Snapshot(self.builtin.ops, contents.records, contents.versions)
        self._spawn(self._let_go_of_unused())

    def _use(self, arena: Arena, ids: Collection[str]) -> None:
        def end() -> None:
            self._calls.subtract(ids)
            ended = {key for key in ids if not self._calls[key]}
            for key in ended:
                del self._calls[key]
            if not ended <= self.current.needs:
                self._spawn(self._let_go_of_unused())

        self._calls.update(ids)
        arena.on_release(end)

    async def _let_go_of_unused(self) -> None:
        async with self._turn:
            shelf = self._shelf
            if shelf and (unused := shelf.held - self.current.needs - self._calls.keys()):
                with contextlib.suppress(ProblemError), disk_errors():
                    await asyncio.to_thread(shelf.let_go, unused)

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            with contextlib.suppress(ProblemError):
                await self.latest()

    def _spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
