"""MiniLM as a stored op: how soon it answers, what a new shape costs, and the memory it takes."""

import functools
import itertools
import random
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import psutil
from huggingface_hub import hf_hub_download

from bench import models
from bench.graphs import MIB, worker_pids
from bench.processes import Served, opserve
from bench.report import Ratio, Report, Target, at_most, milliseconds, seconds
from opserve_client import Client, Graph

SHAPES, WARMING_SHAPES = 2000, 400
NEW_LENGTHS = range(17, 129, 2)
WORD_TABLE = "embeddings.word_embeddings.weight"


def _times(file: str) -> list[Target]:
    """A new service, so that nothing has been compiled."""
    with (
        tempfile.TemporaryDirectory() as state,
        opserve("--cpu-workers", 1, "--state-dir", state) as served,
        Client(served.url) as ops,
    ):
        storing = seconds(lambda: ops.put("minilm", file))
        first = seconds(lambda: ops.call("minilm", models.sentences(1, 16)))
        usual = functools.partial(ops.call, "minilm", models.sentences(1, 128))
        usual()
        added, warm = [], []
        for length in NEW_LENGTHS:
            call = functools.partial(ops.call, "minilm", models.sentences(1, length))
            added.append(seconds(call) - seconds(call))
            warm.append(seconds(usual))
    cost, note = Ratio.of(added, warm), f"({milliseconds(added)} ms over {milliseconds(warm)})"
    return [
        at_most("seconds to store MiniLM's 90 MB file, on disk", 3, storing),
        at_most("seconds for its first call", 5, first),
        at_most("what a new length adds, in warm 128-token calls", 2, cost, note),
    ]


def _mebibytes(served: Served) -> float:
    """Proportional set sizes, in which a page that several processes map counts once in all."""
    pids = [served.pid, *worker_pids(served)]
    return sum(psutil.Process(pid).memory_full_info().pss for pid in pids) / MIB


def _reading_every_weight(ops: Client, name: str) -> Graph:
    """A sentence alone would read few rows of the table of words."""
    g = Graph()
    states = g.call(name, models.sentences(1, 16))["last_hidden_state"]
    g.output(states=states, total=g.sum(ops.ref(name, WORD_TABLE)))
    return g


def _second_worker(served: Served, ops: Client, file: str) -> Target:
    """Workspaces are spread over the workers, so each one picks a worker. Another copy of the model
    runs first, so that libraries and kernels are not counted."""
    with ops.workspace() as first, ops.workspace() as second:
        for name in ("warm", "minilm"):
            ops.put(name, file)
            sizes = [_mebibytes(served)]
            for space in (first, second):
                space.run(_reading_every_weight(ops, name))
                sizes.append(_mebibytes(served))
    note = f"(the first adds {sizes[1] - sizes[0]:.0f})"
    return at_most("MiB that a second worker adds by running it", 8, sizes[2] - sizes[1], note)


def _many_shapes(served: Served, ops: Client) -> Target:
    def run(shapes: Iterable[tuple[int, ...]]) -> float:
        with ThreadPoolExecutor(4) as threads:
            for _ in threads.map(lambda s: ops.call("minilm", models.sentences(*s)), shapes):
                pass
        return _mebibytes(served)

    smallest = sorted(itertools.product(range(1, 513), repeat=2), key=lambda s: s[0] * s[1])
    shapes = random.Random(0).sample(smallest[:SHAPES], SHAPES)
    before, after = run(shapes[:WARMING_SHAPES]), run(shapes[WARMING_SHAPES:])
    what = f"MiB gained from the {WARMING_SHAPES}th different shape to the {SHAPES:,}th"
    return at_most(what, 32, after - before, f"(to {after:.0f}, with two workers)")


def measure() -> Report:
    file = hf_hub_download(*models.MINILM_ONNX)
    targets = _times(file)
    with opserve("--cpu-workers", 2, "--threads", 1) as served, Client(served.url) as ops:
        targets += [_second_worker(served, ops, file), _many_shapes(served, ops)]
    return Report(targets)
