"""Two front ends behind real nginx, with the configuration in deploy/ray."""

import subprocess

import httpx
import numpy as np
import pytest

from bench.private_cluster import Node, free_port
from opserve_client import Client
from tests.cluster.isolated.stories import lose_a_node_under_load, train
from tests.support.server import ROOT, wait_until


@pytest.fixture(scope="module")
def url(fronts, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("nginx"), free_port()
    text = (ROOT / "deploy/ray/nginx.conf").read_text().replace("/tmp/", f"{folder}/")
    text = text.replace("listen 8000", f"listen 127.0.0.1:{port}")
    for number, front in enumerate(fronts, 1):
        text = text.replace(f"front-{number}:8000", f"127.0.0.1:{front.port}")
    (folder / "nginx.conf").write_text(text)
    command = ["nginx", "-e", "stderr", "-c", folder / "nginx.conf", "-g", "daemon off; user root;"]
    with subprocess.Popen(command) as nginx:
        try:
            wait_until((folder / "nginx.pid").exists, what="nginx's start")
            yield f"http://127.0.0.1:{port}"
        finally:
            nginx.terminate()


def test_training_uses_both_front_ends_and_matches_a_local_run(url, fronts, local):
    assert train(url) == train(local.url)
    steps = [front.metric("opserve_requests_total", route="/graph") for front in fronts]
    assert sum(steps) == 40
    assert min(steps) >= 10


def test_a_large_body_passes(url):
    x = np.arange(1 << 22, dtype=np.float32)
    with Client(url, api_key="first", retries=0) as ops:
        np.testing.assert_array_equal(ops.scale(x, scale=2), 2 * x)


def test_killing_a_node_under_load_loses_no_stateless_call(url, cluster, fronts, faults):
    lose_a_node_under_load(cluster.nodes[1], fronts, [url], faults, Node.kill)


def test_a_workspace_outlives_the_front_end_that_began_the_pool(url, fronts):
    path = fronts[0].http.post("/workspaces").headers["location"]
    fronts[0].process.kill()
    fronts[0].process.wait()
    with httpx.Client(base_url=url, headers=fronts[1].http.headers) as http:
        for version in range(1, 7):
            reply = http.post(f"{path}/tensors", json={"inputs": {"w": [version]}})
            assert reply.json()["version"] == version
