"""Check a call and its limits, and put its inputs where a worker finds them."""

import threading
from collections.abc import Callable, Mapping
from typing import NamedTuple

from opserve.calls.attrs import UsedAttrs
from opserve.calls.bare_lists import bare_dtypes
from opserve.calls.batching import rows_of
from opserve.calls.call import Call, check_node_count
from opserve.calls.stored import uses_of
from opserve.memory import Arena
from opserve.offload import run_work
from opserve.problems import ProblemError, invalid, too_large
from opserve.protocol.jobs import LEAST_COST, Run, WorkspaceState, pack_structure
from opserve.protocol.link import Place
from opserve.settings import Settings
from opserve_client.wire import lists
from opserve_client.wire.message import BareList, Ref, label
from opserve_kernels.cache import Cache
from opserve_kernels.compiler.program import Program
from opserve_kernels.dtypes import Spec, spec_of
from opserve_kernels.errors import quote
from opserve_kernels.graph.composite import node_count
from opserve_kernels.graph.lower import GraphLowering
from opserve_kernels.ir.builder import Builder

# Rough speeds of one CPU core. They are used to estimate jobs' costs, and to spread them over the
# workers.
BYTES_PER_SECOND = 4e9
FLOPS_PER_SECOND = 5e10
SECONDS_PER_STEP = 1e-6
SECONDS_PER_TENSOR = 5e-6  # Python's overhead for each input and result

# Longer graphs are handled on a thread, or they would block the event loop for milliseconds.
LONG_GRAPH = 128
LONG_LIST = 8192
LONG_TO_LOWER = 4  # nodes

# The size of the cache of checked graphs. The largest graph takes about a quarter of it.
CHECKED_BYTES = 32 << 20
_ENTRY_BYTES, _RESULT_BYTES = 2048, 256
_STEP_BYTES = 2048  # what Python's objects take for each step of a graph that is being checked

CheckReply = Callable[[Mapping[str, Spec]], None]


class Prepared(NamedTuple):
    """A call that has passed its checks. It holds no tensor, so it can be submitted many times."""

    job: Run  # with no access to a workspace yet
    attrs: UsedAttrs
    outputs: Mapping[str, str]  # the reply's name for a result, to the graph's
    specs: dict[str, Spec]  # of the outputs, by the reply's names
    sizes: dict[str, tuple[int, int, str]]  # their bytes, elements and dtype, by the graph's names
    kept: dict[str, Spec]  # by their names in the workspace
    cost: float
    # The workspace's layout that the checks assumed.
    layout: int | None
    tiled: bool
    offset: int  # the request's random offset, already applied to `attrs`

    def redrawn(self, offset: int) -> "Prepared":
        """A copy for another request, with that request's offset and new random seeds."""
        attrs = self.attrs.with_new_seeds().with_offset(offset)
        job = self.job._replace(attrs=attrs.pickled())
        return self._replace(job=job, attrs=attrs, offset=offset)


class _Outline(NamedTuple):
    refs: dict[str, str]
    specs: dict[str, Spec]
    structure: bytes


class _Checked(NamedTuple):
    """What a front end keeps of a lowered program."""

    results: dict[str, Spec]  # for a dry run, every value
    cost: float


class Preparer:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # Calls that differ only in run-time attributes or in wire format share an entry.
        self._checked: Cache[_Checked] = Cache(CHECKED_BYTES)

    async def prepare(
        self,
        call: Call,
        workspace: WorkspaceState | None,
        arena: Arena,
        check_reply: CheckReply,
        *,
        tiled: bool,
    ) -> tuple[Prepared, dict[str, Place]]:
        """Check a call. `check_reply` may refuse outputs. `tiled`: whether its worker tiles."""
        stored = (workspace and workspace.tensors) or {}
        numbers = sum([len(t.values) for t in call.tensors.values() if isinstance(t, BareList)])
        size = len(call.attrs) + len(call.tensors) + len(call.outputs)
        is_long = size > LONG_GRAPH or numbers > LONG_LIST
        refs, specs, structure = await run_work(
            arena, lambda: self._outline(call, stored), is_long=is_long
        )
        results, cost = self._checked.get((structure, tiled)) or await self._check_in_budget(
            call, specs, structure, arena, tiled=tiled, is_long=is_long
        )

        def finish() -> tuple[Prepared, dict[str, Place]]:
            outputs = {name: name for name in results} if call.graph.wants_all else call.outputs
            replied = {name: results[value] for name, value in outputs.items()}
            check_reply(replied)
            _check_condition(call, results)
            sizes = {outputs[name]: (s.nbytes, s.size, s.dtype) for name, s in replied.items()}
            attrs, layout = UsedAttrs.of(call.graph, call.attrs), workspace and workspace.layout
            attrs = attrs.with_offset(call.offset) if call.offset else attrs
            rows = rows_of(call, structure, results)
            job = Run(structure, attrs.pickled(), refs, dict(call.keep), None, call.keep_if, rows)
            kept = {name: results[value] for name, value in call.keep.items()}
            prepared = Prepared(
                job, attrs, outputs, replied, sizes, kept, cost, layout, tiled, call.offset
            )
            return prepared, _share_inputs(call, specs, arena)

        return await run_work(arena, finish, is_long=is_long)

    async def describe(
        self, call: Call, stored: Mapping[str, Spec], arena: Arena, *, tiled: bool
    ) -> dict[str, Spec]:
        """For a dry run: the dtype and shape of each value, if the call passes its checks."""
        _, specs, structure = await run_work(
            arena, lambda: self._outline(call, stored), is_long=True
        )
        values, _ = await self._check_in_budget(
            call, specs, structure, arena, tiled=tiled, is_long=True
        )
        _check_condition(call, values)
        return values

    def _outline(self, call: Call, stored: Mapping[str, Spec]) -> _Outline:
        refs = _references(call, stored)
        uses, specs = uses_of(call)
        specs |= {value: stored[name] for value, name in refs.items()}
        bare = {}
        for name, tensor in call.tensors.items():
            if isinstance(tensor, BareList):
                bare[name] = tensor
            elif not isinstance(tensor, Ref):
                specs[name] = spec_of(tensor)
        if bare:
            typed = {name: spec.dtype for name, spec in specs.items()}
            for name, dtype in bare_dtypes(call.snapshot.ops, call.graph, bare, typed).items():
                specs[name] = Spec(dtype, bare[name].shape)
        graph = call.graph._replace(replaces=_replacements(call, refs)) if call.keep else call.graph
        return _Outline(refs, specs, pack_structure(graph, specs, uses))

    async def _check_in_budget(
        self,
        call: Call,
        specs: Mapping[str, Spec],
        structure: bytes,
        arena: Arena,
        *,
        tiled: bool,
        is_long: bool,
    ) -> _Checked:
        """Lower and check a graph within the call's memory budget, stopping if the call ends.

        A short request can lower to a great many steps.
        """
        has_ended = threading.Event()

        def on_steps(count: int) -> None:
            if has_ended.is_set():
                raise ProblemError("deadline_exceeded", "the call has ended")
            arena.reserve(count * _STEP_BYTES)

        try:
            return await run_work(
                arena,
                lambda: self._check(call, specs, structure, on_steps, tiled=tiled),
                is_long=is_long or len(call.attrs) > LONG_TO_LOWER or bool(call.snapshot.versions),
            )
        finally:
            has_ended.set()

    def _check(
        self,
        call: Call,
        specs: Mapping[str, Spec],
        structure: bytes,
        on_steps: Callable[[int], None],
        *,
        tiled: bool,
    ) -> _Checked:
        check_node_count(node_count(call.snapshot.ops, call.graph), self._settings.max_nodes)
        lowering = GraphLowering(call.snapshot.ops, call.graph, call.attrs, Builder(on_steps))
        program = lowering.program(specs)
        most_flops, most_bytes = self._settings.max_flops, self._settings.max_result_bytes
        if peak := program.bytes_past(most_bytes, tiled=tiled):
            raise too_large("results", most_bytes, "bytes held at once", "max-result-bytes", peak)
        if program.flops > most_flops:
            raise too_large("matrix products", most_flops, "flops", "max-flops", program.flops)
        if call.is_dry_run:
            return _Checked(lowering.specs(), 0)
        checked = _Checked({name: t.spec for name, t in program.results.items()}, _cost(program))
        weight = _ENTRY_BYTES + len(structure) + _RESULT_BYTES * len(checked.results)
        self._checked.put((structure, tiled), checked, weight)
        return checked


def _cost(program: Program) -> float:
    """Estimate the seconds that a run takes, not counting compilation."""
    return (
        LEAST_COST
        + program.bytes_touched / BYTES_PER_SECOND
        + program.flops / FLOPS_PER_SECOND
        + len(program.steps) * SECONDS_PER_STEP
        + (len(program.inputs) + len(program.results)) * SECONDS_PER_TENSOR
    )


def _check_condition(call: Call, results: Mapping[str, Spec]) -> None:
    if call.keep_if is not None:
        spec = results[call.keep_if]
        if spec.dtype != "bool" or spec.size != 1:
            raise invalid(
                f"keep_if: expected {quote(call.keep_if)} to be one bool, "
                f"got {spec.dtype} {list(spec.shape)}"
            )


def _references(call: Call, stored: Mapping[str, Spec]) -> dict[str, str]:
    refs = {n: t.name for n, t in call.tensors.items() if isinstance(t, Ref) and t.op is None}
    for value, name in refs.items():
        if name not in stored:
            raise invalid(
                f"{label(value)}: expected a tensor of the workspace, {quote(list(stored))}, "
                f"got a ref to {quote(name)}"
            )
    if stored:
        free = call.graph.free_names()
        refs.update({name: name for name in free if name in stored and name not in call.tensors})
    return refs


def _replacements(call: Call, refs: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    inputs, returned = {name: value for value, name in refs.items()}, {*call.outputs, call.keep_if}
    kept = call.keep.items()
    return tuple(
        [(new, inputs[name]) for name, new in kept if name in inputs and new not in returned]
    )


def _share_inputs(call: Call, specs: Mapping[str, Spec], arena: Arena) -> dict[str, Place]:
    return {
        name: arena.share(
            lists.to_array(label(name), tensor, specs[name].dtype, arena)
            if isinstance(tensor, BareList)
            else tensor
        )
        for name, tensor in call.tensors.items()
        if not isinstance(tensor, Ref)
    }
