"""The programs that a worker has compiled. Compiling runs on other threads, beside the jobs."""

import functools
import pickle
import time
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from opserve.problems import ProblemError, too_large
from opserve.protocol.jobs import RESULT_BYTES, Partial, Uses, unpack_structure
from opserve.worker.fibers import Fiber, Steps
from opserve.worker.garbage import Collector
from opserve.worker.stored import StoredOps
from opserve_kernels.backends.base import Array, Backend, Executable
from opserve_kernels.cache import Cache
from opserve_kernels.compiler.profile import Kernel, kernels_of
from opserve_kernels.compiler.program import Program
from opserve_kernels.execute import Binding
from opserve_kernels.graph.lower import GraphLowering
from opserve_kernels.graph.weights import weight_named
from opserve_kernels.ir.builder import Builder
from opserve_kernels.models.bank import Layout, with_bank
from opserve_kernels.ops.attrs import Attrs
from opserve_kernels.ops.registry import Registry

T = TypeVar("T")
OnSteps = Callable[[int], None] | None  # as a `Builder` takes it

# A language model's training step takes about 24 MiB, and a run needs it in a dozen sizes or more.
CACHED_BYTES = 384 << 20
_SMALL_BYTES = 2 << 20  # a program up to this size is quick to compile again
_WAITING_BYTES = 64 << 20  # of the programs that have been checked, and wait for their runs
# What Python's objects take: for an executable, and for each of its steps, nodes and inputs.
_ENTRY_BYTES, STEP_BYTES = 32 << 10, 2 << 10
# A job's threads may take this much beyond the limit, since even the smallest job needs some.
SPARE_SCRATCH_BYTES = 32 << 20
_SHORT_STRUCTURE = 2048  # bytes, which is about a dozen nodes


class Lowered(NamedTuple):
    program: Program
    attrs_types: list[type[Attrs]]  # each node's
    pickled: bytes
    attrs: list[Attrs]
    uses: Uses  # with the weights that its ops supply themselves
    is_profiled: bool


@dataclass
class Compiled:
    binding: Binding
    attrs_types: list[type[Attrs]]  # each node's
    # The latest run's attributes. An executable packs its scalars again only for another list.
    pickled: bytes
    attrs: list[Attrs]
    weights: dict[str, Array]  # the inputs that stored ops supply
    folders: set[str]  # of the stored ops that it needs
    copied_folders: set[str]  # of the weights that are themselves results
    kernels: list[Kernel] | None  # what each task does, if the graph is profiled
    held_bytes: int  # by a run, beyond its inputs

    @property
    def program(self) -> Program:
        return self.binding.executable.program

    @property
    def own_bytes(self) -> int:
        """What keeping it costs, apart from its kernels."""
        steps = max(len(self.program.steps), len(self.binding.executable.plan.tasks))
        return _own_bytes(self.program, steps + len(self.attrs_types))

    def attrs_from(self, pickled: bytes) -> list[Attrs]:
        if pickled != self.pickled:
            self.attrs, self.pickled = validated(self.attrs_types, pickled), pickled
        return self.attrs

    def profile(self, seconds: list[float] | None) -> list[dict[str, Any]] | None:
        if self.kernels is None or seconds is None:
            return None
        return list(map(_profile_line, self.kernels, seconds))  # updates may not have run

    def latest_line(self, seconds: list[float]) -> Partial:
        assert self.kernels is not None
        return Partial(_profile_line(self.kernels[len(seconds) - 1], seconds[-1]))


def _profile_line(kernel: Kernel, seconds: float) -> dict[str, Any]:
    return {**kernel._asdict(), "ms": round(1000 * seconds, 4)}


@dataclass
class _Compiling:
    waiters: int = 0  # compiling is cancelled when this reaches 0
    seconds: float = 0
    future: Future[Compiled] | None = None


@functools.lru_cache(maxsize=128)
def _compiler(team: str, kind: str, is_short: bool) -> ThreadPoolExecutor:
    """The thread that does one kind of work on a team's short programs, or on its long ones.

    Separate threads keep a long compile from delaying another team's, or a short one.
    """
    return ThreadPoolExecutor(1, thread_name_prefix="compiler")


class Executables:
    def __init__(self, backend: Backend, ops: Registry, max_result_bytes: int | None) -> None:
        self._backend = backend
        share = 0 if backend.device == "cpu" else backend.memory_bytes // 2
        self.max_result_bytes = max_result_bytes or max(RESULT_BYTES, share)
        self.stored = StoredOps(backend, ops)
        self.collector = Collector()
        self._compiled: Cache[Compiled] = Cache(CACHED_BYTES)
        self.find = self._compiled.get  # by its structure
        self.lowered: Cache[Lowered] = Cache(_WAITING_BYTES)
        self._compiling: dict[tuple[str, bytes], _Compiling] = {}
        self._in_progress: set[Future[Any]] = set()

    def wait_for(self, fiber: Fiber, structure: bytes = b"") -> Steps[Compiled]:
        """Compile a fiber's program, or another, unless its team has already asked for the same."""
        structure = structure or fiber.job.structure
        attrs, limit = fiber.job.attrs, fiber.job.max_result_bytes
        compiling = self._compiling.setdefault((fiber.team, structure), _Compiling())
        compiling.waiters += 1

        def check_wanted(_steps: int) -> None:
            if not compiling.waiters:
                raise CancelledError

        def work() -> Compiled:
            began = time.thread_time()
            try:
                check_wanted(0)
                return self.compile(structure, attrs, check_wanted, limit)
            finally:
                compiling.seconds = time.thread_time() - began

        if compiling.future is None:
            compiling.future = self.in_background(fiber.team, "compile", work, structure)
        future = compiling.future
        try:
            yield future
        finally:
            fiber.other_seconds, compiling.seconds = compiling.seconds, 0
            compiling.waiters -= 1
            if not compiling.waiters:
                compiling.future = None
                del self._compiling[fiber.team, structure]
        return future.result()

    def in_background(
        self, team: str, kind: str, work: Callable[[], T], structure: bytes = b""
    ) -> Future[T]:
        future = _compiler(team, kind, len(structure) < _SHORT_STRUCTURE).submit(work)
        self._in_progress.add(future)
        future.add_done_callback(self._in_progress.discard)
        return future

    def drop_removed_ops(self) -> None:
        """Forget the versions of stored ops whose files have gone."""
        if removed := self.stored.find_removed():
            self._compiled.drop_if(lambda compiled: not removed.isdisjoint(compiled.folders))
            if not self._in_progress:  # which may be reading them; the next call then drops them
                self.stored.drop(removed)

    def trim(self) -> None:
        """Free the programs whose runs never came, and any garbage."""
        self.lowered.drop_if(lambda _: True)
        self.collector.search_if_due()

    def lower(
        self, structure: bytes, pickled_attrs: bytes, on_steps: OnSteps
    ) -> tuple[Lowered, GraphLowering]:
        graph, specs, uses = unpack_structure(structure)
        ops = self.stored.registry(uses.folders)
        if uses.bank:
            layout = Layout(frozenset(uses.bank[0]), uses.bank[1])
            ops = ops.with_models([with_bank(ops[graph.nodes[0].op], layout)])
        attrs_types = [ops[node.op].attrs for node in graph.nodes]
        attrs = validated(attrs_types, pickled_attrs)
        lowering = GraphLowering(ops, graph, attrs, Builder(on_steps))
        program = lowering.program(specs)
        uses = uses._replace(weights=_homes(program, specs) | uses.weights)
        return Lowered(program, attrs_types, pickled_attrs, attrs, uses, graph.profile), lowering

    def find_or_lower(
        self, structure: bytes, pickled_attrs: bytes, on_steps: OnSteps = None
    ) -> Lowered | Compiled:
        """What it lowers is kept until it has been compiled."""
        if found := self.lowered.get(structure) or self.find(structure):
            return found
        lowered, _ = self.lower(structure, pickled_attrs, on_steps)
        steps = len(lowered.program.steps) + len(lowered.attrs_types)
        weight = len(structure) + _own_bytes(lowered.program, steps)
        self.lowered.put(structure, lowered, min(weight, _WAITING_BYTES // 2))
        return lowered

    def check_size(self, program: Program, limit: int | None) -> None:
        limit = limit or self.max_result_bytes
        if peak := self._backend.bytes_past(program, limit):
            raise _too_large(limit, peak)

    def compile(
        self,
        structure: bytes,
        pickled_attrs: bytes,
        on_steps: OnSteps = None,
        max_result_bytes: int | None = None,
    ) -> Compiled:
        with self.collector.no_searches():
            lowered = self.find_or_lower(structure, pickled_attrs, on_steps)
            if isinstance(lowered, Compiled):
                return lowered
            try:
                self.check_size(lowered.program, max_result_bytes)
                return self._compile_and_keep(structure, len(structure), lowered)
            finally:
                self.lowered.discard(structure)

    def compile_program(self, key: Hashable, lower: Callable[[], Program]) -> Compiled:
        """For a program that is no graph, and has no attributes. `find` then knows it by `key`."""
        with self.collector.no_searches():
            uses = Uses({}, _homes(program := lower(), {}))
            return self._compile_and_keep(key, 0, Lowered(program, [], b"", [], uses, False))

    def _compile_and_keep(self, key: Hashable, key_bytes: int, lowered: Lowered) -> Compiled:
        compiled = self._compile(lowered)
        weight = _weight(key_bytes + compiled.own_bytes)
        self._compiled.put(key, compiled, weight, compiled.binding.executable.code)
        self.collector.after_compiling(len(lowered.program.steps))
        return compiled

    def _compile(self, lowered: Lowered) -> Compiled:
        program, attrs_types, pickled_attrs, attrs, uses, is_profiled = lowered
        homes = uses.weights
        weights = {name: self.stored.weight(*home) for name, home in homes.items()}
        folders = {*uses.folders, *(folder for folder, _ in homes.values())}
        executable = self._backend.compile_with_weights(program, self.stored.resident(homes))
        kernels = kernels_of(program, executable.plan) if is_profiled else None
        held = _fit_in(executable, self.max_result_bytes)
        binding = Binding(executable, weights)
        wanted = {result.storage for result in program.results.values()}
        copied = {home[0] for name, home in homes.items() if program.inputs[name].storage in wanted}
        return Compiled(
            binding, attrs_types, pickled_attrs, attrs, weights, folders, copied, kernels, held
        )


def _homes(program: Program, given: Mapping[str, object]) -> dict[str, tuple[str, str]]:
    """The folder and name of each input that is a stored weight."""
    return {n: home for n in program.inputs if n not in given and (home := weight_named(n))}


def _own_bytes(program: Program, steps: int) -> int:
    """A constant that cannot be written belongs to a stored op, and the others to this program."""
    constants = sum(each.nbytes for each in program.constants.values() if each.flags.writeable)
    return _ENTRY_BYTES + STEP_BYTES * (steps + len(program.inputs)) + constants


def _weight(nbytes: int) -> int:
    """A program's in the cache. Small ones count three times, so that endless new shapes take only
    a third of it. The largest count for only half of it, so that one is kept and others are too."""
    return min(max(nbytes, 3 * min(nbytes, _SMALL_BYTES)), CACHED_BYTES // 2)


def _too_large(limit: int, peak: int) -> ProblemError:
    return too_large("results", limit, "bytes held at once", "max-result-bytes", peak)


def _fit_in(executable: Executable, limit: int) -> int:
    """Leave a run only the threads whose scratch memory fits, and return all that it then holds."""
    results = sum(tensor.storage.nbytes for tensor in executable.program.results.values())
    planned, each = results + executable.plan.arena_bytes, executable.scratch_bytes
    room = max(0, limit - planned) + SPARE_SCRATCH_BYTES
    if each > room:
        raise _too_large(limit, planned + each)
    executable.threads = min(executable.threads, room // max(each, 1))
    return results + executable.temporary_bytes


def validated(attrs_types: list[type[Attrs]], pickled: bytes) -> list[Attrs]:
    """Nodes with the same attributes share one dict, which is validated once."""
    by_node, shared = pickle.loads(pickled), {}
    for attrs_type, values in zip(attrs_types, by_node, strict=True):
        if id(values) not in shared:
            shared[id(values)] = attrs_type.model_validate(values)
    return [shared[id(values)] for values in by_node]
