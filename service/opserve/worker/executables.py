"""The programs that a worker has compiled."""

import pickle
from dataclasses import dataclass
from typing import Any

from opserve.worker.garbage import Collector, no_searches
from opserve.worker.jobs import unpack_structure
from opserve.worker.stored import StoredOps
from opserve_kernels.backends.base import Array, Backend, Executable
from opserve_kernels.cache import Cache
from opserve_kernels.compiler.profile import Kernel, kernels_of
from opserve_kernels.graph.lower import lower
from opserve_kernels.graph.weights import weight_named
from opserve_kernels.ops.attrs import Attrs
from opserve_kernels.ops.registry import Registry

# An executable takes about 2 KiB for each step, node and input, and as much again as 16 of them.
CACHED_STEPS, _ENTRY_STEPS = 1 << 16, 16


@dataclass
class Compiled:
    executable: Executable
    models: list[type[Attrs]]  # each node's
    # Of the latest run. An executable packs its scalars again only when it gets another list.
    pickled: bytes
    attrs: list[Attrs]
    weights: dict[str, Array]  # the inputs that stored ops supply
    folders: set[str]  # of the stored ops that it needs
    kernels: list[Kernel] | None  # what each task does, if the graph is profiled

    def stopwatch(self) -> list[float] | None:
        """An empty list for the times of a run's tasks, if they are wanted."""
        return None if self.kernels is None else []

    def profile(self, seconds: list[float] | None) -> list[dict[str, Any]] | None:
        if self.kernels is None or seconds is None:
            return None
        timed = zip(self.kernels, seconds, strict=True)
        return [{**kernel._asdict(), "ms": round(1000 * time, 4)} for kernel, time in timed]


class Executables:
    def __init__(self, backend: Backend, ops: Registry) -> None:
        self.is_compiling = False  # any thread may ask
        self._backend = backend
        self.stored = StoredOps(backend, ops)
        self._compiled: Cache[Compiled] = Cache(CACHED_STEPS)
        self._collector = Collector()

    def get(self, structure: bytes, pickled_attrs: bytes) -> Compiled:
        compiled = self._compiled.get(structure)
        if compiled is None:
            self.is_compiling = True
            try:
                with no_searches():
                    return self._compile(structure, pickled_attrs)
            finally:
                self.is_compiling = False
        if compiled.pickled != pickled_attrs:
            compiled.attrs = _validated(compiled.models, pickled_attrs)
            compiled.pickled = pickled_attrs
        return compiled

    def drop(self, folders: set[str]) -> None:
        """Forget these versions of stored ops."""
        self._compiled.drop_if(lambda compiled: not folders.isdisjoint(compiled.folders))
        self.stored.drop(folders)

    def _compile(self, structure: bytes, pickled_attrs: bytes) -> Compiled:
        graph, specs, uses = unpack_structure(structure)
        ops = self.stored.registry(uses.folders)
        models = [ops[node.op].attrs for node in graph.nodes]
        attrs = _validated(models, pickled_attrs)
        program = lower(ops, graph, attrs, specs)
        homes = {n: home for n in program.inputs if n not in specs and (home := weight_named(n))}
        homes |= uses.weights
        weights = {name: self.stored.weight(*home) for name, home in homes.items()}
        folders = {*uses.folders, *(folder for folder, _ in homes.values())}
        executable = self._backend.compile(program)
        kernels = kernels_of(program, executable.plan) if graph.profile else None
        compiled = Compiled(executable, models, pickled_attrs, attrs, weights, folders, kernels)
        # The largest programs count for only half, so that one is kept and others are too.
        weight = _ENTRY_STEPS + len(program.steps) + len(models) + len(program.inputs)
        self._compiled.put(structure, compiled, min(weight, CACHED_STEPS // 2))
        self._collector.after_compiling(len(program.steps))
        return compiled


def _validated(models: list[type[Attrs]], pickled: bytes) -> list[Attrs]:
    """Nodes with the same attributes share one dict, which is validated once."""
    by_node, shared = pickle.loads(pickled), {}
    for model, values in zip(models, by_node, strict=True):
        if id(values) not in shared:
            shared[id(values)] = model.model_validate(values)
    return [shared[id(values)] for values in by_node]
