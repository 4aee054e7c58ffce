"""What a local worker may spend its time on, and what it gives back when idle."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opserve_client import Client, Graph
from tests.pool.faults import Faults, outcome, products, tagged
from tests.support.server import Server, wait_until

MIB = 1 << 20


@pytest.mark.slow
def test_a_worker_is_stuck_in_a_run_but_never_in_compiling(tmp_path):
    """The first worker is held longer than the second, which is given up on."""
    faults = Faults(tmp_path)
    environment = {**faults.environment, "FAULTS_STUCK_SECONDS": "1"}
    with Server("--cpu-workers", 2, env=environment) as server, ThreadPoolExecutor(2) as threads:
        pids = [worker["pid"] for worker in server.workers()]
        faults.hold("compile", pids[0])
        faults.hold("run", pids[1])
        compiling = threads.submit(server.http.post, "/graph", json=tagged("compile"))
        wait_until(lambda: faults.calls("compile"), what="the worker's compiling")
        running = threads.submit(server.http.post, "/graph", json=tagged("run"))
        wait_until(lambda: server.workers()[1]["restarts"], what="giving up on the run")
        faults.release("compile")
        assert compiling.result().status_code == running.result().status_code == 200
        assert server.workers()[0]["pid"] == pids[0]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["llvm", "numpy"])
def test_a_job_that_makes_progress_is_never_stuck(start_server, tmp_path, backend):
    """It runs until its deadline, for several times as long as a stuck one may."""
    environment = {**Faults(tmp_path).environment, "FAULTS_STUCK_SECONDS": "1"}
    server = start_server("--cpu-backend", backend, "--threads", 1, env=environment)
    reply = server.http.post("/graph", json=products("endless", 4000, timeout=6))
    assert outcome(reply) == (504, "deadline_exceeded")
    assert server.workers()[0]["restarts"] == 0


@pytest.mark.slow
def test_an_idle_worker_frees_its_arena(start_server):
    graph = Graph()
    table = graph.add(graph.input("column"), graph.input("row"))
    graph.output(picked=graph.gather(table, 0))
    inputs = {"column": np.ones((8192, 1), "f4"), "row": np.ones(8192, "f4")}
    server = start_server()
    with Client(server.url) as ops:
        ops.run(graph, inputs)
    wait_until(lambda: server.metric("opserve_device_memory_bytes") > 256 * MIB)
    wait_until(lambda: server.metric("opserve_device_memory_bytes") < 256 * MIB)
