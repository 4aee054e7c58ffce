"""Write graphs briefly, and lower and run them in this process."""

import functools

import numpy as np

from opserve_kernels.backends import open_backend
from opserve_kernels.backends.panels import Resident, pack
from opserve_kernels.dtypes import spec_of
from opserve_kernels.execute import NEVER, Binding
from opserve_kernels.graph.lower import lower
from opserve_kernels.graph.model import Graph, Node
from opserve_kernels.ops.registry import builtin_ops
from tests.ops.accuracy import assert_same_bits

OPS = builtin_ops()


@functools.cache
def backend(name, threads=None):
    if name == "simulated":
        from tests.support.simulated_gpu import simulated_backend

        return simulated_backend()
    return open_backend(name, threads=threads)


def node(op, reads, writes, **attrs):
    """A node as HTTP takes it. `reads` and `writes` are names in the op's own order."""
    ports = map("x{}".format, range(99)) if OPS[op].is_variadic else OPS[op].inputs
    return {
        "op": op,
        "inputs": dict(zip(ports, reads.split(), strict=False)),
        "outputs": dict(zip(OPS[op].outputs, writes.split(), strict=False)),
        "attrs": attrs,
    }


def parsed(nodes, outputs, backward=None):
    attrs = [OPS[n["op"]].parse_attrs(n["attrs"].items()) for n in nodes]
    structure = tuple(
        Node(n["op"], tuple(n["inputs"].items()), tuple(n["outputs"].items()), each.structure())
        for n, each in zip(nodes, attrs, strict=True)
    )
    return Graph(structure, tuple(outputs), backward), attrs


def checked(nodes, inputs, outputs, backward=None):
    graph, attrs = parsed(nodes, outputs, backward)
    return lower(OPS, graph, attrs, {name: spec_of(a) for name, a in inputs.items()}), attrs


def flat(arrays):
    return {name: array.reshape(-1) for name, array in arrays.items()}


def execute(executable, attrs, inputs, outputs, **options):
    """Returns what is kept. The options are those of `Binding.run`."""
    try:
        next(Binding(executable, {}).run(attrs, inputs, outputs, NEVER, **options))
    except StopIteration as end:
        return end.value
    raise AssertionError("the run paused")


def run_executable(executable, attrs, inputs, **options):
    results = {n: np.full(t.shape, 77, t.dtype) for n, t in executable.program.results.items()}
    execute(executable, attrs, flat(inputs), flat(results), **options)
    return results


def run_program(backend, program, attrs, inputs):
    return run_executable(backend.compile(program), attrs, inputs)


def run_packed(backend, program, attrs, inputs):
    """As in a stored op, with `w` packed. Its plain copy is zeroed, so that using it would show."""
    resident = Resident(["w"], lambda packings: [pack(inputs["w"], each) for each in packings])
    executable = backend.compile_with_weights(program, resident)
    return run_executable(executable, attrs, {**inputs, "w": np.zeros_like(inputs["w"])})


def run_resident(backend, program, attrs, inputs):
    """As in a workspace: every input is on the device, and every result stays there."""
    stored = {name: backend.upload(array) for name, array in flat(inputs).items()}
    executable = backend.compile(program)
    kept = execute(executable, attrs, stored, {}, resident=stored, keep=program.results)

    def fetch(array, like):
        fetched = np.empty(like.size, like.dtype)
        backend.download(array, fetched)
        return fetched.reshape(like.shape)

    assert_same_bits({name: fetch(stored[name], array) for name, array in inputs.items()}, inputs)
    return {name: fetch(kept[name], tensor) for name, tensor in program.results.items()}


def run_graph(backend, nodes, inputs, outputs, backward=None):
    return run_program(backend, *checked(nodes, inputs, outputs, backward), inputs)
