"""Which workers a cluster should have, and what each asks of Ray."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from opserve.cluster.messages import Plan
from opserve.settings import CORES_PER_WORKER
from opserve.worker.jobs import WorkerConfig

# Enough to keep a worker off the nodes that declare no CPU, and never the reason that one waits.
TOKEN_CPU = 0.001


class Post(NamedTuple):
    device: str
    config: WorkerConfig
    options: Mapping[str, Any]  # Ray's


def posts(plan: Plan, cores: Mapping[str, int], gpus: int) -> dict[str, Post]:
    """By worker id. `cores` gives each living node's."""

    def config(gpu: int | None, share: int, memory_sharers: int) -> WorkerConfig:
        threads = plan.threads or max(1, share)
        memory = plan.max_workspace_bytes, memory_sharers, plan.max_result_bytes
        return WorkerConfig(gpu, plan.cpu_backend, threads, *memory, plan.state_dir, plan.plugins)

    found = {}
    if plan.device != "cpu":
        for number in range(gpus):  # Ray shows each only its own GPU, as number 0
            options: dict[str, Any] = {"num_cpus": 0, "num_gpus": 1}
            found[f"cuda-{number}"] = Post(f"cuda:{number}", config(0, 1, 1), options)
    if plan.cpu_workers is not None:
        options = {"num_cpus": TOKEN_CPU, "scheduling_strategy": "SPREAD"}
        on_each_node = math.ceil(plan.cpu_workers / max(1, sum(map(bool, cores.values()))))
        for number in range(plan.cpu_workers):
            share = sum(cores.values()) // plan.cpu_workers
            found[f"cpu-{number}"] = Post("cpu", config(None, share, on_each_node), options)
    elif plan.device != "cuda":
        for node, count in cores.items():
            here = NodeAffinitySchedulingStrategy(node, soft=False)
            options = {"num_cpus": TOKEN_CPU, "scheduling_strategy": here}
            workers = count and max(1, count // CORES_PER_WORKER)
            for number in range(workers):
                post = Post("cpu", config(None, count // workers, workers), options)
                found[f"cpu-{node[:8]}-{number}"] = post
    return found


def count(nodes: Sequence[Mapping[str, Any]], resource: str) -> dict[str, int]:
    """How much of a resource each living node of `ray.nodes()` has."""
    return {n["NodeID"]: int(n["Resources"].get(resource, 0)) for n in nodes if n["Alive"]}
