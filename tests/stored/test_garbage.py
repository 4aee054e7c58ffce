"""A worker sets its executables aside from the garbage collector, so they must form no cycles."""

import gc

import pytest

from opserve_kernels.dtypes import spec_of
from opserve_kernels.graph.lower import lower
from opserve_kernels.graph.model import Graph, Node
from opserve_kernels.ops.registry import builtin_ops
from tests.graphs.support import backend
from tests.onnx.support import Imported, tiny


@pytest.mark.parametrize(
    "name",
    ["numpy", *(pytest.param(name, marks=pytest.mark.slow) for name in ("llvm", "simulated"))],
)
def test_a_training_steps_executable_is_freed_with_no_search(name):
    model, (inputs, _) = tiny("vit")
    imported = Imported(model)
    op, given = imported.op, imported.weights | inputs
    attrs, specs = op.parse_attrs([]), {name: spec_of(array) for name, array in given.items()}
    node = Node("model", tuple(zip(given, given, strict=True)), ((op.outputs[0], "y"),), ())
    graph = Graph((node,), tuple(f"{weight}@GRAD" for weight in op.stored.weights), "y")
    executable = backend(name).compile(
        lower(builtin_ops().with_models([op]), graph, [attrs], specs)
    )
    assert len(executable.program.steps) > 100
    gc.collect()
    del executable
    assert gc.collect() == 0
