"""Tuning on real text beside eager PyTorch, and what serving many adapters costs."""

import functools
import re
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np

from bench.graphs import MIB, memory_of, worker_pids
from bench.kernels import THREADS
from bench.processes import Served, contender, opserve
from bench.report import Bar, Ratio, Report, Target, at_least, at_most, interleave, seconds, table
from opserve.cli.tuning.data import Example
from opserve.cli.tuning.tasks import ChatModel, Embedder, Task
from opserve_client import Client, Trainer
from opserve_client._folders import locate

MINILM, SMOLLM2 = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS, RANK, RATE = 5, 8, 5e-5
ADAPTERS, TOGETHER, NEW_TOKENS = 50, 8, 32
# A longer paragraph would make PyTorch pad its batch to 4,000 tokens, and decide the result alone.
MOST_CHARACTERS = 1000
# Three rounds of calls fill it, so that only what the adapters add is counted afterwards.
CACHE_BYTES = 64 << 20


class Case(NamedTuple):
    name: str
    model: str
    task: type[Task]
    rank: int
    rows: int  # in a batch
    warming_steps: int
    turn_steps: int


CASES = [
    Case("MiniLM, every weight", MINILM, Embedder, 0, 16, 16, 2),
    Case("SmolLM2, LoRA", SMOLLM2, ChatModel, RANK, 4, 6, 2),
]


def examples() -> list[Example]:
    """The paragraphs of Python's language reference, each as its first sentence and the rest."""
    paragraphs = (" ".join(each.split()) for text in topics.values() for each in text.split("\n\n"))
    short = (each for each in paragraphs if len(each) <= MOST_CHARACTERS)
    pairs = (re.split(r"(?<=\.) (?=[A-Z])", each, maxsplit=1) for each in short)
    different = {pair[0]: pair[1] for pair in pairs if len(pair) == 2}
    found = [
        Example(
            "",
            pair,
            tuple(
                {"role": r, "content": c} for r, c in zip(("user", "assistant"), pair, strict=True)
            ),
        )
        for pair in {second: (first, second) for first, second in different.items()}.values()
    ]
    return [found[row] for row in np.random.default_rng(0).permutation(len(found))]


def _for_peer(task: Task, rows: Sequence[int]) -> dict[str, Any]:
    ids = [[text["input_ids"].tolist() for text in task.texts[row]] for row in rows]
    if isinstance(task, Embedder):
        return {"queries": [each[0] for each in ids], "passages": [each[1] for each in ids]}
    texts = [task.texts[row][0] for row in rows]
    labels = [np.where(text["loss_mask"], text["input_ids"], -100).tolist() for text in texts]
    return {"input_ids": [each[0] for each in ids], "labels": labels}


def _pids(served: Served) -> list[int]:
    return [served.pid, *worker_pids(served)]


def _training(case: Case) -> tuple[list[Target], list[str], Bar]:
    """No batch comes twice. New processes make each peak the case's own."""
    with (
        opserve("--cpu-workers", 1, "--threads", THREADS[-1]) as served,
        Client(served.url, timeout=600) as ops,
        ops.workspace() as space,
        contender("PyTorch", THREADS[-1], "bench.peers.torch_tuning") as peer,
    ):
        ops.put("model", folder := locate(case.model))
        count = case.rows * (case.warming_steps + ROUNDS * case.turn_steps)
        task = case.task(ops, "model", examples()[:count], truncate=True)
        batches = np.arange(count).reshape(-1, case.rows).tolist()
        lora = {"lora": "all-linear", "lora_alpha": 2 * RANK} if case.rank else dict[str, Any]()
        trainer = Trainer(ops, space, task.loss, learning_rate=RATE, **lora)
        peer_pid, peer_loss = peer.ask(str(folder), case.rank, RATE, _for_peer(task, batches[0]))
        own_loss = space.run(trainer.graph(task.loss), task.batch(batches[0])).outputs["out"]
        np.testing.assert_allclose(own_loss, peer_loss, atol=1e-3)
        pids = [*_pids(served), peer_pid]
        for pid in pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # so that the peak is counted from here
        steps: dict[str, Callable[[list[int]], object]] = {
            "opserve": lambda rows: trainer.step(task.batch(rows)),
            "PyTorch": lambda rows: peer.ask(_for_peer(task, rows)),
        }
        for rows in batches[: case.warming_steps]:  # this plans the commonest sizes
            steps["opserve"](rows)
        steps["PyTorch"](batches[0])
        queues = {name: iter(batches[case.warming_steps :]) for name in steps}

        def turn(name: str) -> float:
            return seconds(
                lambda: [steps[name](next(queues[name])) for _ in range(case.turn_steps)]
            )

        times = interleave({name: functools.partial(turn, name) for name in steps}, ROUNDS)
        assert trainer.steps == len(batches)  # none was skipped
        *own, peers = (memory_of(pid, "VmHWM") / MIB for pid in pids)
    tokens = sum(map(task.tokens, range(case.warming_steps * case.rows, count)))
    lead = Ratio.of(times["PyTorch"], times["opserve"])
    targets = [
        at_least(f"{case.name}: speed over PyTorch", 1.5, lead),
        at_most(f"{case.name}: memory over PyTorch's", 1, sum(own) / peers),
    ]
    rates = (f"{tokens / sum(each):,.0f}" for each in times.values())
    row = [case.name, *rates, f"{sum(own):,.0f}", f"{peers:,.0f}"]
    return targets, row, Bar(f"Tuning {case.name}", "PyTorch", lead)


def _put_adapters(ops: Client, task: Task, layers: Sequence[str], count: int) -> list[str]:
    """Each has other random values."""
    random, names = np.random.default_rng(0), [f"{layers[0]}-{n}" for n in range(count)]
    with ops.workspace() as space:
        trainer = Trainer(ops, space, task.loss, lora=layers, learning_rate=RATE)
        shapes = {name: spec["shape"] for name, spec in space.describe()["tensors"].items()}
        ups = [name for name in trainer.trained if name.endswith(".lora_b")]
        for name in names:
            space.update({up: np.float32(random.normal(0, 0.01, shapes[up])) for up in ups})
            trainer.publish(name)
    return names


def _serving() -> list[Target]:
    """The adapters have PEFT's defaults for this model: rank 8, on the queries and values."""
    flags = "--cpu-workers", 1, "--threads", THREADS[-1], "--max-cache-bytes", CACHE_BYTES
    with (
        opserve(*flags) as served,
        Client(served.url, timeout=600) as ops,
        ThreadPoolExecutor(TOGETHER) as threads,
    ):
        ops.put("model", SMOLLM2)
        task = ChatModel(ops, "model", examples()[:256], truncate=True)
        prompts = (example.messages[:1] for example in task.examples)

        def generate(models: Sequence[str], tokens: int = NEW_TOKENS) -> float:
            options = {"max_tokens": tokens, "ignore_eos": True, "seed": 0}
            asked = [{"name": name, "messages": next(prompts), **options} for name in models]
            return seconds(lambda: list(threads.map(lambda each: ops.generate(**each), asked)))

        def resident() -> int:
            return sum(memory_of(pid, "VmRSS") for pid in _pids(served))

        base = ["model"] * TOGETHER
        for _ in range(3):
            generate(base)
        before, names = resident(), _put_adapters(ops, task, ["q_proj", "v_proj"], ADAPTERS)
        for first in range(0, ADAPTERS, TOGETHER):
            generate(names[first : first + TOGETHER], 2)
        for _ in range(2):
            generate(names[:TOGETHER])
        added = resident() - before
        own = ADAPTERS * sum(array.nbytes for array in ops.weights(names[0]).values())
        turns = {"base": base, "adapters": names[:TOGETHER]}
        times = interleave({n: functools.partial(generate, m) for n, m in turns.items()}, ROUNDS)
    rate = TOGETHER * NEW_TOKENS / statistics.median(times["adapters"])
    return [
        at_most(f"memory that {ADAPTERS} adapters add, over their own bytes", 2, added / own),
        at_least(
            f"{TOGETHER} streams of {TOGETHER} adapters: rate over the base's",
            0.8,
            Ratio.of(times["base"], times["adapters"]),
            f"({rate:.0f} tokens a second)",
        ),
    ]


def measure() -> Report:
    targets, rows, bars = zip(*map(_training, CASES), strict=True)
    headings = ("tuning", "tokens a second", "PyTorch's", "peak MiB", "PyTorch's")
    return Report(
        [*(t for own in targets for t in own), *_serving()], [table(headings, rows)], bars
    )
