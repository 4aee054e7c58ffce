"""Make programs from ops or from the builder's steps, and run them on any back end."""

import functools
from typing import NamedTuple

import numpy as np

from opserve_kernels.backends import open_backend
from opserve_kernels.compiler.program import Program
from opserve_kernels.dtypes import NUMPY_DTYPES, spec_of
from opserve_kernels.graph.lower import lower
from opserve_kernels.graph.model import Graph, Node
from opserve_kernels.ir.builder import Builder
from opserve_kernels.local import run_on
from opserve_kernels.ops.registry import builtin_ops
from tests.graphs.support import execute

OPS = builtin_ops()


class Job(NamedTuple):
    program: Program
    inputs: dict
    attrs: list = ()

    def run(self, backend, resident=()):
        """`resident` has the inputs that are already on the device."""
        results = {
            name: np.full(tensor.shape, 77, NUMPY_DTYPES[tensor.dtype])
            for name, tensor in self.program.results.items()
        }
        inputs, outputs = (
            {name: array.reshape(-1) for name, array in arrays.items()}
            for arrays in (self.inputs, results)
        )
        executable = backend.compile(self.program)
        execute(executable, self.attrs, inputs | dict(resident), outputs, resident=resident)
        return results


def graph_job(nodes, inputs, wanted, backward=None):
    """A node is an op, the names that it reads, the name of its first output, and attributes."""
    attrs = [OPS[op].parse_attrs(given.items()) for op, _, _, given in nodes]
    structure = tuple(
        Node(
            op,
            tuple(zip(OPS[op].inputs, reads.split(), strict=False)),
            ((OPS[op].outputs[0], name),),
            parsed.structure(),
        )
        for (op, reads, name, _), parsed in zip(nodes, attrs, strict=True)
    )
    specs = {name: spec_of(array) for name, array in inputs.items()}
    return Job(lower(OPS, Graph(structure, tuple(wanted), backward), attrs, specs), inputs, attrs)


def run_steps(backend, record, *arrays):
    """What `record(builder, *tensors)` comes to. An array may be any NumPy view, and its tensor
    is the same view of the same memory."""
    builder, wholes, inputs, views = Builder(), {}, {}, []
    for name, array in enumerate(arrays):
        inputs[name] = array if array.base is None else array.base
        wholes[name] = builder.tensor(*spec_of(inputs[name]))
        inputs[name] = inputs[name].ravel(order="K")
        offset = (array.ctypes.data - inputs[name].ctypes.data) // array.itemsize
        strides = tuple(stride // array.itemsize for stride in array.strides)
        views.append(
            wholes[name]._replace(
                shape=array.shape, size=array.size, strides=strides, offset=offset
            )
        )
    out = record(builder, *views)
    results = {"out": out if out.is_whole else builder.copy(out)}
    return Job(Program(wholes, results, builder.steps), inputs).run(backend)["out"]


def run_op(backend, name, inputs, **attrs):
    return run_on(backend, OPS[name], inputs, attrs, None, {})


@functools.cache
def llvm():
    return open_backend("llvm", threads=1)


def assert_same_bits(actual, expected, context=""):
    """NaN payloads aside."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = f"u{actual.itemsize}"
    with np.errstate(invalid="ignore"):
        both_nan = (actual != actual) & (expected != expected)
    wrong = np.flatnonzero((actual.view(bits) != expected.view(bits)) & ~both_nan)
    assert not wrong.size, f"{context}: {actual.flat[wrong[:3]]} at {wrong[:3]}"


def assert_same_results(actual, expected, context=""):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_same_bits(actual[name], expected[name], f"{context} {name}")
