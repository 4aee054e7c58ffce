"""A real Ray cluster on this machine, in namespaces of its own, for benchmarks and tests.

Ray listens on the machine's network address whatever it is told, and runs code for whoever
connects. So it gets a network with only loopback, and a process table that ends with the command.
"""

import contextlib
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import psutil

_MARK = "IN_PRIVATE_NETWORK"
_STARTED = "started:"


def isolated(command: Sequence[str]) -> list[str]:
    """The shell stays as process 1, to reap orphans."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    namespaces = [*user, "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    script = f'ip link set lo up && {_MARK}=1 "$@"; exit $?'
    return ["unshare", *namespaces, "sh", "-c", script, "sh", *command]


def why_not_isolable() -> str | None:
    if not (shutil.which("unshare") and shutil.which("ip")):
        return "needs `unshare` and `ip` (util-linux and iproute2)"
    trial = subprocess.run(isolated(["true"]), capture_output=True, text=True)
    return f"needs a network namespace: {trial.stderr.strip()}" if trial.returncode else None


def is_isolated() -> bool:
    if _MARK not in os.environ:
        return False
    return {name for name, state in psutil.net_if_stats().items() if state.isup} == {"lo"}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class Node:
    def __init__(self, pids: Sequence[int]) -> None:
        self._roots = [psutil.Process(pid) for pid in pids]

    def processes(self) -> list[psutil.Process]:
        found = []
        for root in self._roots:
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [root, *root.children(recursive=True)]
        return found

    def send_signal(self, number: int) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill(self) -> None:
        """As a power cut would: nothing gets to say goodbye."""
        self.send_signal(signal.SIGSTOP)
        self.send_signal(signal.SIGKILL)


class Cluster:
    """Its clients need `environment`, which has its token."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        if not is_isolated():
            raise RuntimeError("a cluster may start only within isolated()")
        self._folder = Path(tempfile.mkdtemp(prefix="ray-"))  # short, for its sockets' sake
        self._port = free_port()
        self._launchers: list[subprocess.Popen[str]] = []
        self.address = f"127.0.0.1:{self._port}"
        self.nodes: list[Node] = []
        self.environment = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which means: stay on loopback
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": str(self._folder),
            "RAY_worker_niceness": "0",  # or other work on the machine starves the workers
            **(environment or {}),
        }

    def add_head(self, cpus: int = 1) -> Node:
        """After another has been killed, this begins a new cluster at the same address."""
        launcher = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **self.environment},
        )
        self._launchers.append(launcher)
        return self._add(
            num_cpus=cpus,
            gcs_server_port=self._port,
            include_dashboard=False,
            include_log_monitor=False,
        )

    def add_node(self, cpus: int = 1, gpus: int = 0) -> Node:
        return self._add(num_cpus=cpus, num_gpus=gpus)

    def _add(self, **options: object) -> Node:
        launcher = self._launchers[-1]
        print(json.dumps(options), file=launcher.stdin, flush=True)
        for line in launcher.stdout or ():
            if line.startswith(_STARTED):
                self.nodes.append(Node(json.loads(line.removeprefix(_STARTED))))
                return self.nodes[-1]
        raise RuntimeError("a Ray node did not start; see standard error")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for node in self.nodes:
            node.kill()
        for launcher in self._launchers:
            launcher.kill()
            launcher.communicate()
        shutil.rmtree(self._folder, ignore_errors=True)


def _launch_nodes() -> None:
    """One for each line of input. `ray start` joins no second node to a loopback cluster, so this
    uses Ray's own class for clusters on one machine, in a process that may share their fate."""
    from ray import cluster_utils

    cluster: Any = cluster_utils.Cluster(shutdown_at_exit=False)
    for line in sys.stdin:
        node = cluster.add_node(object_store_memory=512 << 20, **json.loads(line))
        pids = [info.process.pid for infos in node.all_processes.values() for info in infos]
        print(_STARTED, json.dumps(pids), flush=True)


if __name__ == "__main__":
    _launch_nodes()
