"""Remember the numbers that deleted names have used, so that none is used twice."""

import contextlib
import re
from pathlib import Path

from opserve.state import durable

MOST_REMEMBERED = 1024
_FLOOR = "floor"
_NUMBER = re.compile(rb'"version": ?([0-9]{1,18})')


def number_in(record: Path) -> int:
    """A record's current version, which comes first in it. The rest may be damaged."""
    with contextlib.suppress(FileNotFoundError):
        if found := _NUMBER.search(record.read_bytes()):
            return int(found[1])
    return 0


def _write_number(file: Path, number: int) -> None:
    durable.replace(file, b'{"version": %d}\n' % number)


class DeletedNames:
    """A deleted name's record moves here, which needs no room on the disk.

    Past MOST_REMEMBERED, the oldest give way to the highest of their numbers, the floor. A name
    that is not remembered starts above that.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def last_number(self, file: str) -> int:
        return number_in(self.folder / file) or number_in(self.folder / _FLOOR)

    def add(self, record: Path) -> None:
        moved = record.replace(self.folder / record.name)
        durable.confirm(self.folder)
        durable.confirm(record.parent)
        with contextlib.suppress(OSError):  # on a full disk, a later delete does it
            self._forget_oldest()
        with contextlib.suppress(OSError):  # no limit counts these files, and a record may be long
            _write_number(moved, number_in(moved))

    def _forget_oldest(self) -> None:
        if len(files := list(self.folder.glob("*.json"))) > MOST_REMEMBERED:
            oldest = sorted(files, key=lambda file: file.stat().st_ctime_ns)[:-MOST_REMEMBERED]
            floor = max(map(number_in, [self.folder / _FLOOR, *oldest]))
            _write_number(self.folder / _FLOOR, floor)
            for file in oldest:
                file.unlink()
