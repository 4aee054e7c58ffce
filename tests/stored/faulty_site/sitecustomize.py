"""A clock that jumps and a disk that fails, for a service. tests/stored/faults.py drives it."""

import errno
import os
import sys
import time
from pathlib import Path

FOLDER = Path(os.environ["STATE_FAULTS_FOLDER"])
_renamed_into = set()  # folders, since "unsynced" was switched on


def _monotonic(monotonic=time.monotonic):
    """Only workspaces feel the jump. It would time out everything else."""
    module = sys._getframe(1).f_globals.get("__name__", "")
    is_felt = module.startswith(("opserve.workspaces.", "opserve.worker.workspace"))
    return monotonic() + (3601 * len(list(FOLDER.glob("hour-*"))) if is_felt else 0)


def _fsync(descriptor, fsync=os.fsync):
    path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
    if path.is_dir() and (FOLDER / "no-folder-sync").exists():
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
    if not (FOLDER / "unsynced").exists():
        _renamed_into.clear()
    elif path in _renamed_into:
        raise OSError(errno.EIO, os.strerror(errno.EIO))
    if path.is_file() and (FOLDER / "full").exists():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if path.suffix == ".safetensors" and (FOLDER / "die-saving").exists():
        os._exit(9)
    fsync(descriptor)


def _on_event(event, arguments):
    if event == "os.rename" and (FOLDER / "unsynced").exists():
        _renamed_into.update(Path(path).parent for path in arguments[:2])
    elif event == "import" and (sweeper := sys.modules.get("opserve.workspaces.sweeper")):
        sweeper.SWEEP_SECONDS = 0.05


sys.addaudithook(_on_event)
time.monotonic, os.fsync = _monotonic, _fsync
