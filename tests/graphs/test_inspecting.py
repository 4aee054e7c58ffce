"""Profiles and checks for NaNs on each back end."""

import numpy as np
import pytest

from opserve_kernels.compiler.profile import kernels_of
from opserve_kernels.dtypes import spec_of
from opserve_kernels.errors import NotANumberError
from opserve_kernels.graph.lower import lower
from tests.graphs.random_graphs import RandomGraph
from tests.graphs.support import OPS, backend, node, parsed, run_executable, run_graph
from tests.ops.accuracy import assert_same_bits

BACKENDS = ["numpy", "llvm", pytest.param("simulated", marks=pytest.mark.slow)]


def inspected(name, nodes, inputs, outputs, backward=None):
    graph, attrs = parsed(nodes, outputs, backward)
    graph = graph._replace(check_nan=True, profile=True)
    program = lower(OPS, graph, attrs, {name: spec_of(a) for name, a in inputs.items()})
    executable, seconds = backend(name).compile(program), []
    results = run_executable(executable, attrs, inputs, seconds=seconds)
    return results, list(zip(kernels_of(program, executable.plan), seconds, strict=True))


@pytest.mark.parametrize(("name", "seed"), [*(("numpy", s) for s in range(10)), ("llvm", 10)])
def test_inspecting_changes_no_bit(name, seed):
    graph = RandomGraph(seed, "float32", 6, backend("numpy"), smooth=True)
    wanted = [graph.total, *graph.gradients_op_by_op()]
    got, profile = inspected(name, graph.nodes, graph.inputs, wanted, graph.total)
    assert_same_bits(got, run_graph(backend(name), graph.nodes, graph.inputs, wanted, graph.total))
    assert all(kernel.nodes for kernel, _ in profile)


@pytest.mark.parametrize("name", BACKENDS)
def test_a_long_tensor_is_searched_to_its_end(name):
    nodes, x = [node("sqrt", "x", "r"), node("sum", "r", "s")], np.ones((3, 5000), "f4")
    got, profile = inspected(name, nodes, {"x": x}, ["s"])
    assert got["s"] == x.size
    assert {n for kernel, _ in profile for n in kernel.nodes} == {"node 0 (sqrt)", "node 1 (sum)"}
    assert all(kernel.nodes for kernel, _ in profile)
    x[2, 4998:] = -1
    with pytest.raises(NotANumberError, match=r"node 0 \(sqrt\).*\[2, 4998\]"):
        inspected(name, nodes, {"x": x}, ["s"])
