"""Seeded random graphs, against op-by-op calls and finite differences."""

import functools

import numpy as np
import pytest

from opserve_kernels.backends import open_backend
from tests.graphs.random_graphs import RandomGraph
from tests.graphs.support import checked, run_graph, run_program, run_resident
from tests.ops.accuracy import FLOATS, assert_same_bits
from tests.support.simulated_gpu import simulated_backend

slow = pytest.mark.slow


@functools.cache
def backend(name):
    return simulated_backend() if name == "simulated" else open_backend(name)


def seeds(name, quick, more, *marks):
    return [
        pytest.param(name, seed, marks=[*marks, *[slow] * (seed >= quick)])
        for seed in range(quick + more)
    ]


@pytest.mark.parametrize(
    ("name", "seed"),
    [*seeds("llvm", 8, 40), *seeds("simulated", 1, 7), *seeds("cuda", 16, 0, pytest.mark.gpu)],
)
def test_fused_equals_op_by_op_bit_for_bit(name, seed):
    graph = RandomGraph(seed, FLOATS[seed % 4], 8 + seed * 7 % 24, backend(name))
    expected = {value: graph.values[value] for value in (graph.total, *graph.sample_of_values())}
    expected |= graph.gradients_op_by_op()
    program, attrs = checked(graph.nodes, graph.inputs, expected, graph.total)
    for run in (run_program, run_resident):
        assert_same_bits(run(backend(name), program, attrs, graph.inputs), expected)


@pytest.mark.parametrize(("name", "seed"), [*seeds("numpy", 40, 400), *seeds("llvm", 2, 10)])
def test_gradients_match_finite_differences(name, seed):
    graph = RandomGraph(1000 + seed, "float64", 3 + seed % 16, backend(name), casts=False)
    rng = np.random.default_rng(seed)
    upstream = np.asarray(rng.normal(size=graph.values[graph.total].shape))
    run = functools.partial(run_graph, backend(name), graph.nodes)
    wanted = [f"{leaf}@GRAD" for leaf in graph.leaves]
    gradients = run({**graph.inputs, f"{graph.total}@GRAD": upstream}, wanted, graph.total)
    for leaf, gradient in zip(graph.leaves, gradients.values(), strict=True):
        step = 1e-7 * rng.normal(size=gradient.shape)
        above, below = (
            run({**graph.inputs, leaf: np.asarray(x)}, [graph.total])[graph.total] * upstream
            for x in (graph.inputs[leaf] + step, graph.inputs[leaf] - step)
        )
        noise = 1e-14 * (1 + abs(above).sum())
        change = (above - below).sum() / 2
        assert (gradient * step).sum() == pytest.approx(change, rel=1e-5, abs=noise), leaf
