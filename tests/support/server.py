"""A real `opserve serve` process on loopback."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

from tests.support.programs import require

ROOT = Path(__file__).resolve().parents[2]
OPSERVE = (sys.executable, "-m", "opserve")


def clean_environment(**added):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("OPSERVE_", "OTEL_"))}
    return {**kept, **added}


def wait_until(condition, seconds=30, what="the condition"):
    """Poll until `condition()` is truthy, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} did not hold within {seconds} s"
        time.sleep(0.02)
    return value


class Server:
    """`flags` come after `--port 0 --device cpu`, and so may replace them."""

    def __init__(self, *flags, env=None, prefix=(), verify=True):
        if prefix:
            require(prefix[0])
        self._folder = tempfile.TemporaryDirectory(prefix="opserve-test-")
        self._stdout, self._stderr = (Path(self._folder.name, name) for name in ("out", "err"))
        command = [*prefix, *OPSERVE, "serve", "--port", "0", "--device", "cpu", *map(str, flags)]
        environment = clean_environment(**{"XDG_STATE_HOME": self._folder.name, **(env or {})})
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            self.process = subprocess.Popen(command, stdout=stdout, stderr=stderr, env=environment)
        try:
            wait_until(lambda: "curl" in self.banner or self.process.poll() is not None, 120)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.process.kill()
            raise
        self.url, port = re.search(r"(https?://\S+:(\d+)) ", self.banner).groups()
        self.port = int(port)
        key = (env or {}).get("OPSERVE_API_KEYS", "").split(",")[0]
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, timeout=90, headers=headers, verify=verify)

    @property
    def banner(self):
        return self._stdout.read_text()

    @property
    def log(self):
        return self._stderr.read_text()

    def log_entries(self):
        lines = self.log.splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("\n")]

    def wait_for_log(self, text):
        """The first entry that holds `text`. Entries are written a moment after they happen."""
        return wait_until(lambda: [e for e in self.log_entries() if text in str(e)], what=text)[0]

    def workers(self):
        return self.http.get("/workers").json()["workers"]

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        lines = self.http.get("/metrics").text.splitlines()
        matching = (line for line in lines if re.match(rf"{name}[{{ ]", line))
        return sum(float(line.split()[-1]) for line in matching if all(w in line for w in wanted))

    def stop(self):
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(15)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
