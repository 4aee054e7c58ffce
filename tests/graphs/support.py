"""Write graphs briefly, run them in this process, and watch what a back end is asked to do."""

import weakref

import numpy as np

from opserve_kernels.backends.numpy import NumpyBackend
from opserve_kernels.dtypes import spec_of
from opserve_kernels.graph.check import check
from opserve_kernels.graph.execute import execute
from opserve_kernels.graph.model import Graph, Node
from opserve_kernels.ops import OPS
from tests.ops.accuracy import assert_same_bits


def node(op, reads, writes, **attrs):
    """A node as HTTP takes it. `reads` and `writes` are names in the op's own order."""
    return {
        "op": op,
        "inputs": dict(zip(OPS[op].inputs, reads.split(), strict=False)),
        "outputs": dict(zip(OPS[op].outputs, writes.split(), strict=False)),
        "attrs": attrs,
    }


def checked(nodes, inputs, outputs, backward=None):
    attrs = [OPS[n["op"]].parse_attrs(n["attrs"].items()) for n in nodes]
    structure = tuple(
        Node(n["op"], tuple(n["inputs"].items()), tuple(n["outputs"].items()), parsed.structure())
        for n, parsed in zip(nodes, attrs, strict=True)
    )
    specs = {name: spec_of(array) for name, array in inputs.items()}
    return check(Graph(structure, tuple(outputs), backward), attrs, specs), attrs


def run_program(backend, program, attrs, inputs):
    results = {name: np.full(t.shape, 77, t.dtype) for name, t in program.results.items()}
    flat = ({name: a.reshape(-1) for name, a in arrays.items()} for arrays in (inputs, results))
    execute(program, attrs, backend, *flat)
    return results


def run_resident(backend, program, attrs, inputs):
    """As in a workspace: every input is on the device, and every result stays there."""
    stored = {name: backend.upload(array.reshape(-1)) for name, array in inputs.items()}
    kept = execute(program, attrs, backend, stored, {}, resident=stored, keep=program.results)

    def fetch(array, like):
        fetched = np.empty(like.size, like.dtype)
        backend.download(array, fetched)
        return fetched.reshape(like.shape)

    assert_same_bits({name: fetch(stored[name], array) for name, array in inputs.items()}, inputs)
    return {name: fetch(kept[name], tensor) for name, tensor in program.results.items()}


def run_graph(backend, nodes, inputs, outputs, backward=None):
    return run_program(backend, *checked(nodes, inputs, outputs, backward), inputs)


class WatchedBackend(NumpyBackend):
    def __init__(self):
        super().__init__(threads=1)
        self.kernels = []
        self.products = 0
        self.live_bytes = self.peak_bytes = 0

    def empty(self, dtype, size):
        array = super().empty(dtype, size)
        self._count(array.nbytes)
        weakref.finalize(array, self._count, -array.nbytes)
        return array

    def _count(self, change):
        self.live_bytes += change
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def launch(self, kernel, *rest):
        self.kernels.append(kernel)
        super().launch(kernel, *rest)

    def matmul(self, *arguments):
        self.products += 1
        super().matmul(*arguments)
