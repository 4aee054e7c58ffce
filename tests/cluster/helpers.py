import subprocess

from tests.support.server import OPSERVE, Server, clean_environment

KEYS = {"OPSERVE_API_KEYS": "first,second"}
FLAGS = ("--device", "auto", "--max-workspaces", 4)


def front_end(cluster, *flags, env=None):
    environment = {**cluster.environment, **(env or {})}
    return Server("--ray-address", cluster.address, *flags, env=environment)


def keepers(head):
    return [process for process in head.processes() if process.name().startswith("ray::Keeper")]


def opserve(*words, env=None):
    environment = clean_environment(**(env or {}))
    return subprocess.run(
        [*OPSERVE, *words], env=environment, capture_output=True, text=True, timeout=120
    )


def stop_pool(cluster):
    done = opserve("stop-pool", "--ray-address", cluster.address, env=cluster.environment)
    assert done.returncode == 0, done.stderr
    return done.stdout
