"""Connect to a Ray cluster, and name the pool's actors on it."""

import contextlib
import logging
import socket
import time
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import AuthenticationError, RayError, RaySystemError

from opserve.pool.health import STUCK
from opserve.problems import StartError
from opserve.protocol.environment import WORKER_ENVIRONMENT
from opserve.protocol.jobs import Usage
from opserve_kernels.errors import quote

NAMESPACE = "opserve"
KEEPER = "keeper"
_SILENT_SECONDS = 10
ACTOR_OPTIONS = {
    "namespace": NAMESPACE,
    "lifetime": "detached",
    "get_if_exists": True,
    "max_restarts": -1,
    "enable_task_events": False,
    # Actors inherit the environment of `ray start`, which may be a front end's too.
    "runtime_env": {
        "env_vars": {**WORKER_ENVIRONMENT, "OPSERVE_API_KEYS": "", "OPSERVE_API_KEY": ""}
    },
}


class UnreachableError(StartError):
    """The cluster cannot be reached now, and is worth trying again."""


def connect(address: str) -> None:
    """Connect to Ray. The port is tested first, since Ray takes minutes to give up on one."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port):  # to Ray, some other forms mean "start a new cluster"
        raise StartError(f"--ray-address: expected the head's HOST:PORT, got {quote(address)}")
    try:
        socket.create_connection((host, port), timeout=3).close()
        ray.init(address, namespace=NAMESPACE, log_to_driver=False, logging_level=logging.CRITICAL)
    except AuthenticationError:
        raise StartError(
            f"the Ray cluster at {address} did not accept this process; "
            "set RAY_AUTH_MODE and RAY_AUTH_TOKEN as on its head"
        ) from None
    except OSError as error:
        cause = error.strerror or str(error).partition("\n")[0]
        raise UnreachableError(f"the Ray cluster at {address} is unreachable: {cause}") from None
    except RuntimeError as error:
        raise UnreachableError(
            f"cannot join the Ray cluster at {address}, which needs a node on this machine "
            f"(`ray start --address`) and the same Ray and Python: {' '.join(str(error).split())}"
        ) from None


def stop_actors() -> tuple[list[str], list[str]]:
    """Stop the pool's actors. Returns their names, and the workspaces that could not be saved.

    The keeper is stopped first, or it would replace the workers. It may start one more as it dies,
    so the list is read again until it is empty.
    """
    stopped: dict[str, None] = {}
    failures = []
    while names := sorted(str(name) for name in ray.util.list_named_actors()):
        actors = {}
        for name in [KEEPER] if KEEPER in names else names:
            with contextlib.suppress(ValueError):  # it has just gone
                actors[name] = ray.get_actor(name)
        saving = {n: a.shut_down.remote() for n, a in actors.items() if n != KEEPER}
        for name, actor in actors.items():
            if name in saving:
                failures += [f"{name}: {cause}" for cause in _await_saving(actor, saving[name])]
            ray.kill(actor)
            stopped[name] = None
        time.sleep(0.5)
    return list(stopped), failures


def _usage_of(actor: Any) -> Usage:
    try:
        usage: Usage = ray.get(actor.heartbeat.remote(), timeout=_SILENT_SECONDS).usage
    except RaySystemError:  # another release's answer cannot be read, but its worker is saving
        return Usage()
    return usage


def _await_saving(actor: Any, reply: Any) -> list[str]:
    """Wait for a worker to save its workspaces, while it makes progress. Returns the failures."""
    held = 0  # the workspaces of a worker that is dead already were lost before this stop
    try:
        while True:
            usage = _usage_of(actor)
            held = max(held, usage.workspaces)
            if ray.wait([reply], timeout=1)[0]:
                return list(ray.get(reply))
            if usage.is_stuck:
                return [STUCK]
    except RayError:
        return ["it died while it was saving its workspaces"] if held else []
