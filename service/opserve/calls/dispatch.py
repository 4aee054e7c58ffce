"""Take a call through checking, the pool and its workspace, within its deadline."""

import contextlib
import functools
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import numpy as np

from opserve.caller import Caller
from opserve.calls.call import Call
from opserve.calls.deadlines import Deadline
from opserve.calls.prepare import LONG_GRAPH, CheckReply, Prepared, Preparer, Ready
from opserve.offload import run_work
from opserve.pool.base import Pool
from opserve.pool.ticket import Outcome, Placement, Ticket
from opserve.problems import ProblemError, invalid
from opserve.protocol.link import Place
from opserve.schema.envelopes import Computing
from opserve.worker.workspaces import growth
from opserve.workspaces.opened import OpenWorkspace
from opserve.workspaces.registry import WorkspaceRegistry
from opserve_client.wire.message import Array, WireError
from opserve_kernels.dtypes import NUMPY_DTYPES, Spec
from opserve_kernels.errors import OpError


class KnownCall(NamedTuple):
    """A request that matches a cached, prepared call, and so has not been decoded."""

    prepared: Prepared
    inputs: dict[str, Place]
    options: Computing
    decode: Callable[[], Awaitable[Call]]  # used if the cached checks turn out to be stale
    offset: int


class Result(NamedTuple):
    prepared: Prepared
    inputs: dict[str, Place]
    data: dict[str, memoryview]  # the bytes of each output, by the graph's name for it
    outcome: Outcome
    workspace: OpenWorkspace | None

    @property
    def outputs(self) -> dict[str, Array]:
        values = self.prepared.outputs
        return {
            name: np.ndarray(shape, NUMPY_DTYPES[dtype], self.data[values[name]])
            for name, (dtype, shape) in self.prepared.specs.items()
        }


class Dispatcher:
    def __init__(self, pool: Pool, workspaces: WorkspaceRegistry, preparer: Preparer) -> None:
        self._pool = pool
        self._workspaces = workspaces
        self._preparer = preparer

    async def run(self, call: Call | KnownCall, caller: Caller, check_reply: CheckReply) -> Result:
        options = call.options
        self._pool.check_device(options.device)
        async with Deadline(options.timeout):
            if options.workspace is None:
                ready = await self._prepare(call, None, caller, check_reply)
                return await self._submit(ready, options.device, None, caller)
            keep = call.prepared.job.keep if isinstance(call, KnownCall) else call.keep
            async with self._workspaces.open(
                options.workspace, caller, options.if_version, is_change=bool(keep)
            ) as space:
                return await self.run_in(space, call, caller, check_reply)

    async def describe(self, call: Call, caller: Caller) -> dict[str, Spec]:
        """Do a dry run: check the call, and report its values' dtypes and shapes."""
        options, stored, space = call.options, {}, None
        self._pool.check_device(options.device)
        async with Deadline(options.timeout):
            if options.workspace is not None:
                async with self._workspaces.open(
                    options.workspace, caller, options.if_version, is_change=False
                ) as space:
                    await space.refresh()
                    stored = dict(space.tensors)
            placement = space.placement if space else Placement(options.device)
            return await self._preparer.describe(call, stored, placement, caller)

    async def run_in(
        self, space: OpenWorkspace, call: Call | KnownCall, caller: Caller, check_reply: CheckReply
    ) -> Result:
        """Run a call in a workspace.

        The call is checked against the workspace's cached shapes, which another front end may have
        changed. So the shapes are refreshed before a call is refused, and the worker checks them
        too.
        """
        device = call.options.device
        if not space.worker.fits(device):
            raise invalid(f"device: expected the workspace's, {space.worker.device}, got {device}")
        if space.state is None:
            await space.refresh()
        while True:
            try:
                ready = await self._prepare(call, space, caller, check_reply)
            except (OpError, WireError, ProblemError):
                if space.is_fresh:
                    raise
                await space.refresh()
                continue
            try:
                async with self._room_for(ready.prepared, space):
                    result = await self._submit(ready, device, space, caller)
            except ProblemError as problem:
                await space.follow(problem)
                continue
            space.update(result.outcome.answer)
            if not result.outcome.answer.is_stale:
                return result

    def _room_for(
        self, prepared: Prepared, space: OpenWorkspace
    ) -> contextlib.AbstractAsyncContextManager[None]:
        has_quota = space.caller.team.workspace_bytes is not None
        if has_quota and (more := growth(space.tensors, prepared.kept)) > 0:
            return self._workspaces.limits.room_for(space, more)
        return contextlib.nullcontext()

    async def _prepare(
        self,
        call: Call | KnownCall,
        space: OpenWorkspace | None,
        caller: Caller,
        check_reply: CheckReply,
    ) -> Ready:
        state = space.state if space else None
        if isinstance(call, KnownCall):
            prepared = call.prepared
            if prepared.layout == (state and state.layout):
                if (drawn := len(prepared.attrs.drawn)) or call.offset != prepared.offset:
                    is_long = drawn + len(prepared.attrs.lack_offsets) > LONG_GRAPH
                    draw = functools.partial(prepared.redrawn, call.offset)
                    prepared = await run_work(caller.lease, draw, is_long=is_long)
                return Ready(prepared, call.inputs)
            call = await call.decode()
        placement = space.placement if space else Placement(call.options.device)
        return await self._preparer.prepare(call, state, placement, caller, check_reply)

    async def _submit(
        self, ready: Ready, device: str, space: OpenWorkspace | None, caller: Caller
    ) -> Result:
        (prepared, inputs, check), lease, outputs, data = ready, caller.lease, {}, {}
        for value, (nbytes, size, dtype) in prepared.sizes.items():
            buffer, at, data[value] = lease.take(nbytes)
            outputs[value] = buffer, at, size, dtype
        job = prepared.job._replace(visit=space.visit) if space else prepared.job
        if read := caller.read_kernels:
            job = job._replace(reports_kernels=True)
        placement = space.placement if space else Placement(device)
        ticket = Ticket(job, placement, caller.team.name, lease, inputs, outputs, prepared.cost)
        ticket.follows = check
        return Result(
            prepared, inputs, data, await self._pool.run(ticket, caller.request_id, read), space
        )
