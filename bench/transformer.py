"""What a transformer needs: row kernels and attention beside PyTorch, and cheap tiny kernels."""

import functools
import statistics
from pathlib import Path

import numpy as np

from bench import cache
from bench.cases import ATTENTIONS, ROW_OPS, Case
from bench.contender import median_seconds
from bench.graphs import MIB, memory_of, worker_pids
from bench.kernels import THREADS, measure_cases
from bench.processes import opserve
from bench.report import (
    Ratio,
    Report,
    Target,
    at_least,
    at_most,
    milliseconds,
    table,
)
from opserve_client import Client
from opserve_kernels.backends import open_backend
from opserve_kernels.dtypes import Spec
from opserve_kernels.execute import execute
from opserve_kernels.graph.lower import lower
from opserve_kernels.graph.model import Graph, Node
from opserve_kernels.ops.registry import builtin_ops

ROW_SHAPES = ((4096, 384), (1536, 128))
TINY_KERNELS = 300
ATTENTION_SHAPE = (1, 4096, 12, 64)
ROUNDS = 7


def _row_kernels() -> tuple[list[Target], str]:
    cases = [Case(op, "float32", shape) for op in ROW_OPS for shape in ROW_SHAPES]
    results = measure_cases(cases, ("opserve", "PyTorch"), rounds=15)
    leads = {key: Ratio.of(times["PyTorch"], times["opserve"]) for key, times in results.items()}
    targets = []
    for op in ROW_OPS:
        own = ((lead, case, threads) for (case, threads), lead in leads.items() if case.op == op)
        lead, case, threads = min(own)
        note = f"{case.sizes[0]}×{case.sizes[1]}, {threads} thread{'s' * (threads > 1)}"
        targets.append(at_least(f"{op}: speed over PyTorch, at worst", 1, lead, note))
    rows = [
        [
            f"{case.op} {case.sizes[0]}×{case.sizes[1]}",
            *(f"{milliseconds(results[case, n]['opserve'])} ms: {leads[case, n]}" for n in THREADS),
        ]
        for case in cases
    ]
    headings = (f"{n} thread{'s' * (n > 1)}: time, and speed over PyTorch" for n in THREADS)
    return targets, table(("float32", *headings), rows)


def _tiny_kernels() -> Target:
    """A transpose between each two scales keeps them from fusing."""
    ops, nodes, attrs = builtin_ops(), [], []
    link: dict[str, dict[str, object]] = {"transpose": {"perm": [1, 0]}, "scale": {"bias": 1}}
    links = list(link.items()) * TINY_KERNELS
    for number, (op, given) in enumerate(links):
        attrs.append(ops[op].parse_attrs(given.items()))
        ports = (("x", f"v{number}"),), (("out", f"v{number + 1}"),)
        nodes.append(Node(op, *ports, attrs[-1].structure()))
    last = f"v{len(links)}"
    program = lower(ops, Graph(tuple(nodes), (last,)), attrs, {"v0": Spec("float32", (4, 6))})
    executable = open_backend("llvm").compile(program)
    x, out = np.arange(24, dtype=np.float32), np.empty(24, np.float32)
    run = functools.partial(execute, executable, attrs, {"v0": x}, {last: out})
    seconds = statistics.median(median_seconds(run) for _ in range(ROUNDS))
    np.testing.assert_array_equal(out, x + TINY_KERNELS)
    kernels = len(executable.plan.tasks)
    return at_most(f"µs for each of a chain of {kernels} tiny kernels", 1, 1e6 * seconds / kernels)


def _attention_memory() -> Target:
    """A new worker for each length, since one keeps the memory of its last run."""
    peaks, names = [], ("query", "key", "value", "out_grad")
    for length in (ATTENTION_SHAPE[1], 4 * ATTENTION_SHAPE[1]):
        x = np.zeros((1, length, 2, 64), np.float32)
        with opserve("--cpu-workers", 1) as served, Client(served.url) as ops:
            (pid,) = worker_pids(served)
            ops.call("attention_grad", dict.fromkeys(names, x[:, :600]))  # compiles its kernels
            before = memory_of(pid)
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # so that the peak counts from here
            ops.call("attention_grad", dict.fromkeys(names, x))
            peaks.append((memory_of(pid, "VmHWM") - before) / MIB)
    note = f"({peaks[0]:.0f} MiB, then {peaks[1]:.0f})"
    return at_most("attention_grad's memory at 4 times that length", 4.4, peaks[1] / peaks[0], note)


def _attention() -> list[Target]:
    cases = [Case(op, "float32", ATTENTION_SHAPE) for op in ATTENTIONS]
    results = measure_cases(cases, ("opserve", "PyTorch"))
    return [
        at_least(
            f"{case.op.replace('_', ' ')} on {case.sizes[1]:,} tokens: speed over PyTorch",
            1,
            Ratio.of(times["PyTorch"], times["opserve"]),
            f"{milliseconds(times['opserve'])} ms",
        )
        for case in cases
        if (times := results[case, THREADS[-1]])
    ]


def measure() -> Report:
    row_targets, row_table = _row_kernels()
    cache_target, cache_table = cache.measure(*ATTENTION_SHAPE[1:])
    attention_targets = [*_attention(), _attention_memory(), cache_target]
    return Report([*row_targets, *attention_targets, _tiny_kernels()], [row_table, cache_table])
