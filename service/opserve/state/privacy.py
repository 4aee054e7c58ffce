"""Keep a state folder from the machine's other users, and teams' data from callers with no key."""

import contextlib
import logging
import os
import stat
from collections.abc import Iterator
from pathlib import Path

import orjson

logger = logging.getLogger(__name__)

_OTHERS = stat.S_IRWXG | stat.S_IRWXO
_OWN_ENTRIES = {"format.json", "lock", "workspaces.lock", "ops", "workspaces", "damaged"}
# The records in a state folder, and the field of each that is empty unless a team made it.
_TEAM_FIELDS = {
    "ops/names/*.json": "maker",
    "ops/holds/*.json": "maker",
    "workspaces/*/record.json": "team",
}


def make_new_files_private() -> None:
    """This holds for the whole process, and for those that it starts."""
    os.umask(os.umask(_OTHERS) | _OTHERS)


def make_private(folder: Path) -> None:
    """Make a state folder, or take away other users' access to what is in it."""
    folder.mkdir(parents=True, exist_ok=True)
    names = set(os.listdir(folder))
    # A folder such as /tmp or /srv is not ours to close, and nor is a volume that root owns.
    is_shared = any(name[0] != "." for name in names - _OWN_ENTRIES)
    if not is_shared and not folder.stat().st_mode & stat.S_ISVTX:
        with contextlib.suppress(OSError):
            _close(folder)
    failures = []
    for path in (path for name in names & _OWN_ENTRIES for path in _tree(folder / name)):
        try:
            _close(path)
        except FileNotFoundError:  # another front end has just removed it
            pass
        except OSError as error:  # some network mounts have modes only as mount options
            failures.append(error)
    if failures:
        logger.warning("other users may be able to read the state folder: %s", failures[0])


def _tree(top: Path) -> Iterator[Path]:
    yield top
    for folder, folders, files in os.walk(top):
        paths = (Path(folder, name) for name in folders + files)
        yield from (path for path in paths if not path.is_symlink())


def _close(path: Path) -> None:
    if (mode := stat.S_IMODE(path.stat().st_mode)) & _OTHERS:
        path.chmod(mode & ~_OTHERS)


def holds_teams_data(folder: Path) -> bool:
    for pattern, field in _TEAM_FIELDS.items():
        for file in folder.glob(pattern):
            # What a damaged record describes is served to nobody.
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                record = orjson.loads(file.read_bytes())
                if record[field] or any(map(_is_private, [record, *record.get("earlier", ())])):
                    return True
    return False


def _is_private(version: dict[str, object]) -> bool:
    """An op that belongs to no team has such a version once an admin has stored one unshared."""
    return bool(version["team"]) and version.get("share") is False
