"""Let hours pass for a real service's workspaces, and make its disk fail."""

import os
import signal
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.server import ROOT, wait_until


class StateFaults:
    def __init__(self, folder):
        self._folder = folder
        folder.mkdir(exist_ok=True)
        path = os.pathsep.join([str(Path(__file__).parent / "faulty_site"), str(ROOT)])
        self.environment = {"STATE_FAULTS_FOLDER": str(folder), "PYTHONPATH": path}

    def pass_an_hour(self):
        (self._folder / f"hour-{time.monotonic_ns()}").touch()

    @contextmanager
    def disk(self, fault):
        """One of "full", "unsynced" (after a rename), "no-folder-sync" and "die-saving"."""
        (self._folder / fault).touch()
        try:
            yield
        finally:
            (self._folder / fault).unlink()


def kill_workers(server):
    pids = {worker["pid"] for worker in server.workers()}
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    wait_until(
        lambda: all(w["state"] == "ready" and w["pid"] not in pids for w in server.workers())
    )
