"""What Ray adds to a call, and what a second node adds to the rate: `python -m bench.scaling`.

Every node is on this machine, and apart from the front end's own, so tensors cross Ray's transport
but no real network.
"""

import contextlib
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families
from scipy.special import ndtr

from bench.cases import Array
from bench.private_cluster import Cluster, is_isolated, isolated, why_not_isolable
from bench.report import Ratio
from opserve_client import Client, Graph, Workspace
from opserve_kernels import run

SIZES = {"4 KiB": 4 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20}
WARM_SECONDS = 1.5  # the first use of each page of Ray's object store is slow
CALL_SECONDS = 2
ROUNDS, RATE_SECONDS = 5, 4
CALLERS = 4  # two to a worker, so that neither waits for its next graph
SIDE = 512
LAYERS = 24


class Service(NamedTuple):
    url: str
    front_end: psutil.Process

    def wait_for_workers(self, count: int) -> None:
        for _ in range(600):
            workers = httpx.get(f"{self.url}/workers", trust_env=False).json()["workers"]
            if sum(worker["state"] == "ready" for worker in workers) == count:
                return
            time.sleep(0.2)
        raise TimeoutError(f"expected {count} ready workers, got {workers}")


@contextlib.contextmanager
def _serving(environment: Mapping[str, str], *flags: str) -> Iterator[Service]:
    command = [sys.executable, "-m", "opserve", "serve", "--port=0", "--device=cpu", "--threads=1"]
    inherited = {name: text for name, text in os.environ.items() if not name.startswith("OPSERVE_")}
    with subprocess.Popen(
        [*command, "--log-level=warning", *flags],
        env={**inherited, **environment},
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            banner = server.stdout.readline() if server.stdout else ""
            if not (url := re.search(r"http://\S+", banner)):
                raise RuntimeError("the server did not start")
            service = Service(url[0], psutil.Process(server.pid))
            service.wait_for_workers(1)
            yield service
        finally:
            server.terminate()


def _call_cost(url: str, nbytes: int, watched: list[psutil.Process]) -> list[float]:
    """The median seconds of a call, then the CPU seconds that each watched process spends on it."""
    label = np.random.default_rng(0).random((nbytes // 4096, 1024), np.float32)
    expected = 0.9 * label.astype(np.float64) + 0.1 / 1024
    with Client(url, retries=0) as ops:
        end = time.perf_counter() + WARM_SECONDS
        while time.perf_counter() < end:
            ops.label_smooth(label)
        before = [sum(process.cpu_times()[:2]) for process in watched]
        times: list[float] = []
        end = time.perf_counter() + CALL_SECONDS
        while (started := time.perf_counter()) < end:
            out = ops.label_smooth(label)
            times.append(time.perf_counter() - started)
        after = [sum(process.cpu_times()[:2]) for process in watched]
    np.testing.assert_allclose(out, expected, rtol=1e-6)
    spent = [(late - early) / len(times) for early, late in zip(before, after, strict=True)]
    return [statistics.median(times), *spent]


def _seconds_computing(url: str) -> float:
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", trust_env=False).text)
    return sum(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == "opserve_request_seconds_sum" and sample.labels["stage"] == "compute"
    )


def _operands() -> tuple[Array, Array]:
    random = np.random.default_rng(0)
    x, w = random.standard_normal((2, SIDE, SIDE), np.float32)
    return x, w * (2 / SIDE) ** 0.5


def _graph_rate(url: str) -> tuple[float, float]:
    """Graphs a second, and the mean number of workers computing. Each graph is many products and
    gelus of resident tensors, and returns 2 KiB."""
    x, w = _operands()
    graph = Graph()
    value, expected = graph.stored("x"), x.astype(np.float64)
    for _ in range(LAYERS):
        value = graph.gelu(graph.mul(value, graph.stored("w")))
        product = expected @ w
        expected = product * ndtr(product)
    graph.output(means=graph.mean(value, axis=0))
    means = expected.mean(axis=0)
    tolerance = 1e-3 * np.abs(means).max()

    def keep_running(workspace: Workspace) -> float:
        started, runs = time.perf_counter(), 0
        while (seconds := time.perf_counter() - started) < RATE_SECONDS:
            got = workspace.run(graph).outputs["means"]
            if not np.abs(got - means).max() <= tolerance:
                raise AssertionError(f"expected {means}, got {got}")
            runs += 1
        return runs / seconds

    with Client(url, retries=0) as ops, contextlib.ExitStack() as stack:
        workspaces = [stack.enter_context(ops.workspace()) for _ in range(CALLERS)]
        for workspace in workspaces:
            workspace.update(x=x, w=w)
            workspace.run(graph)
        before, started = _seconds_computing(url), time.perf_counter()
        with ThreadPoolExecutor(CALLERS) as threads:
            rate = sum(threads.map(keep_running, workspaces))
        elapsed = time.perf_counter() - started
        return rate, (_seconds_computing(url) - before) / elapsed


def _bare_rate(seconds: float) -> float:
    """The same graphs a second, op by op in this process, with no service and no Ray."""
    x, w = _operands()
    started, runs = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        value = x
        for _ in range(LAYERS):
            product = run("mul", {"x": value, "y": w}, threads=1)["out"]
            value = run("gelu", {"x": product}, threads=1)["out"]
        runs += 1
    return runs / elapsed


def _rates(cluster: Cluster, service: Service) -> dict[str, list[tuple[float, float]]]:
    """The second node comes and goes in each round, since the machine's own speed drifts."""
    rates: dict[str, list[tuple[float, float]]] = defaultdict(list)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
        list(processes.map(_bare_rate, [1, 1]))
        for _ in range(ROUNDS):
            one = _graph_rate(service.url)
            alone, together = (sum(processes.map(_bare_rate, [RATE_SECONDS] * n)) for n in (1, 2))
            node = cluster.add_node()
            service.wait_for_workers(2)
            two = _graph_rate(service.url)
            node.kill()
            service.wait_for_workers(1)
            rates["graphs a second, on one-thread nodes"].append((one[0], two[0]))
            rates["workers computing meanwhile"].append((one[1], two[1]))
            rates["graphs a second, in bare processes"].append((alone, together))
    return rates


def _measure() -> None:
    with _serving({}, "--cpu-workers=1") as service:
        local = [_call_cost(service.url, size, []) for size in SIZES.values()]
    with Cluster() as cluster:
        cluster.add_head(cpus=0)
        cluster.add_node()
        with _serving(cluster.environment, f"--ray-address={cluster.address}") as service:
            watched = [service.front_end, *service.front_end.children()]
            on_ray = [_call_cost(service.url, size, watched) for size in SIZES.values()]
            rates = _rates(cluster, service)

    print("| label_smooth, ms | local pool | Ray | Ray adds | front end's CPU | relay's CPU |")
    print("|---|--:|--:|--:|--:|--:|")
    for size, (near,), (far, *cpu) in zip(SIZES, local, on_ray, strict=True):
        cells = [f"{seconds * 1000:.2f}" for seconds in (near, far, far - near, *cpu)]
        print(f"| {size} | {' | '.join(cells)} |")
    print("\n| | one | two | two over one |")
    print("|---|--:|--:|--:|")
    for name, pairs in rates.items():
        one, two = ([pair[side] for pair in pairs] for side in (0, 1))
        medians = f"{statistics.median(one):.2f} | {statistics.median(two):.2f}"
        print(f"| {name} | {medians} | {Ratio.of(two, one)} |")


def main() -> int | str:
    if is_isolated():
        _measure()
        return 0
    if reason := why_not_isolable():
        return f"bench.scaling {reason}"
    command = isolated([sys.executable, "-m", "bench.scaling"])
    # The reference products' idle BLAS threads would spin, and take cores from the nodes.
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=Path(__file__).parents[1], env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
