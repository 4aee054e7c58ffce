"""These tests run on local processes, and again on Ray when tests/cluster isolates them."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from bench.private_cluster import Cluster, is_isolated
from tests.cluster.helpers import KEYS, front_end, stop_pool
from tests.pool.faults import Faults, ready_pids, wait_for_jobs
from tests.support.server import Server

LIMITS = ("--threads", 1, "--max-workspaces", 4, "--max-result-bytes", "1TiB")


@pytest.fixture(scope="package")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="package")
def start_pool(faults, tmp_path_factory):
    """Gives a context manager for a server with that many workers."""

    def locally(workers, has_state_dir):
        state = ("--state-dir", tmp_path_factory.mktemp("state")) if has_state_dir else ()
        return Server("--cpu-workers", workers, *state, *LIMITS, env={**faults.environment, **KEYS})

    if not is_isolated():
        yield locally
        return

    @contextlib.contextmanager
    def on_ray(workers, _has_state_dir):
        flags = ("--cpu-workers", workers, "--state-dir", tmp_path_factory.mktemp("state"))
        with front_end(cluster, *flags, *LIMITS, env=KEYS) as server:
            yield server
        stop_pool(cluster)

    with Cluster(faults.environment) as cluster:
        cluster.add_head()
        cluster.add_node()
        yield on_ray


@pytest.fixture(scope="module")
def _module_pool(start_pool, request):
    has_state_dir = getattr(request.module, "HAS_STATE_DIR", False)
    with start_pool(request.module.WORKERS, has_state_dir) as server:
        yield server


@pytest.fixture
def pool(_module_pool, faults, request):
    """A server whose workers, as many as the module's WORKERS, are all ready and idle."""
    ready_pids(_module_pool, request.module.WORKERS)
    yield _module_pool
    faults.reset()
    wait_for_jobs(_module_pool, 0)


@pytest.fixture
def pids(pool):
    return [worker["pid"] for worker in pool.workers()]


@pytest.fixture
def begin(pool, faults):
    """Posts a graph, and returns the future of its reply."""
    with ThreadPoolExecutor(32) as threads:
        yield lambda graph, **options: threads.submit(
            pool.http.post, "/graph", json=graph, **options
        )
        faults.reset()


@pytest.fixture
def make_workspace(pool):
    made = []

    def make(**fields):
        reply = pool.http.post("/workspaces", json=fields)
        assert reply.status_code == 201, reply.text
        made.append(reply.json()["id"])
        return made[-1]

    yield make
    for workspace in made:
        pool.http.delete(f"/workspaces/{workspace}")
