"""These tests are collected only inside the namespace that test_on_ray.py makes."""

import pytest

from bench.private_cluster import Cluster, is_isolated
from tests.cluster.helpers import FLAGS, KEYS, front_end
from tests.pool.faults import Faults
from tests.support.server import Server

collect_ignore_glob = [] if is_isolated() else ["test_*.py"]


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def cluster(faults):
    """Two nodes, which have the API keys in their environment, as a front end's own node may."""
    with Cluster({**faults.environment, **KEYS}) as started:
        started.add_head()
        started.add_node()
        yield started


@pytest.fixture(scope="module")
def fronts(cluster):
    with front_end(cluster, *FLAGS) as first, front_end(cluster, *FLAGS) as second:
        yield first, second


@pytest.fixture(scope="module")
def local():
    with Server("--threads", 1, env=KEYS) as server:
        yield server
