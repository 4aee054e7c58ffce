"""Hold, crash and watch the jobs of real workers, so that no test depends on how long they take."""

import json
import os
import socket
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support.server import ROOT, wait_until


class Faults:
    """A call with an input named `@tag` is noted as it starts, and may then be held."""

    def __init__(self, folder):
        self._folder = folder
        path = os.pathsep.join([str(Path(__file__).parent / "site"), str(ROOT)])
        self.environment = {"FAULTS_FOLDER": str(folder), "PYTHONPATH": path}

    def reset(self):
        for file in self._folder.iterdir():
            file.unlink()

    def hold(self, tag, *pids):
        for pid in pids:
            (self._folder / f"hold-{tag}-{pid}").touch()

    def release(self, tag):
        for file in self._folder.glob(f"hold-{tag}-*"):
            file.unlink()

    @contextmanager
    def crashing_at_start(self):
        (self._folder / "broken").touch()
        yield
        (self._folder / "broken").unlink()

    def _read(self, journal):
        file = self._folder / journal
        return [line.split() for line in file.read_text().splitlines()] if file.exists() else []

    def crashes(self):
        return len(self._read("crashed"))

    def keys_seen(self):
        """By the pid of each worker, the API keys that it started with."""
        return {int(pid): keys for keys, pid in self._read("keys")}

    def calls(self, function):
        """How often a front end has come to `parse_nodes` or a call's `outline`, or a worker has
        come to `lower` or `compile` a program."""
        return len(self._read(function))

    def callers(self, function):
        return [int(pid) for _, pid in self._read(function)]

    def order(self):
        return [tag for tag, _ in self._read("started")]

    def pids(self, tag):
        return [int(pid) for started, pid in self._read("started") if started == tag]

    def wait_for_start(self, tag, nth=1):
        """The pid of the worker that began it for the nth time."""
        return wait_until(lambda: self.pids(tag)[nth - 1 :], 60, f"the start of {tag}")[0]


def tagged(tag, **fields):
    """A graph that doubles [1, 2]."""
    node = {"op": "add", "inputs": {"x": f"@{tag}", "y": f"@{tag}"}, "outputs": {"out": "out"}}
    return {"inputs": {f"@{tag}": [1, 2]}, "nodes": [node], "outputs": ["out"], **fields}


def products(tag, count, side=1024, **fields):
    """A chain of square matrix products, from a small body."""
    nodes = [
        {"op": "mul", "inputs": {"x": x, "y": y}, "outputs": {"out": f"h{n}"}}
        for n, (x, y) in enumerate([(f"@{tag}", "row"), *((f"h{n}", "h0") for n in range(count))])
    ]
    nodes.append({"op": "sum", "inputs": {"x": f"h{count}"}, "outputs": {"out": "out"}})
    inputs = {f"@{tag}": [[0]] * side, "row": [[0] * side]}
    return {"inputs": inputs, "nodes": nodes, "outputs": ["out"], **fields}


def endless_products(tag, **fields):
    """As much work as one call may ask for, which is over a minute's on one core."""
    return products(tag, 60, 4096, timeout=600, **fields)


@contextmanager
def abandoned(server, graph, key=None):
    """Send a call, and hang up when the block ends."""
    body, key = json.dumps(graph).encode(), key or server.http.headers.get("authorization", "")
    head = f"POST /graph HTTP/1.1\r\nHost: x\r\nAuthorization: {key}\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n".encode() + body)
        yield


def ready_pids(server, count):
    """Wait until that many workers are ready, and are truly alive."""

    def ready():
        pids = [worker["pid"] for worker in server.workers() if worker["state"] == "ready"]
        return len(pids) == count and all(map(psutil.pid_exists, pids)) and pids

    return wait_until(ready, 120, f"{count} ready workers")


def wait_for_jobs(server, count):
    wait_until(lambda: server.metric("opserve_queued_jobs") == count, what=f"{count} jobs")


def outcome(reply):
    return reply.status_code, reply.json().get("code")
