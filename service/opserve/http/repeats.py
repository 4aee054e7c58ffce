"""Calls that repeat an earlier one but for their tensors' values, as most of a program's calls do.

Two calls with the same URL, formats and description (an Arrow header, or JSON with no tensors)
are checked and planned alike. So a repeat goes from its body straight to a worker.
"""

import pickle
import re
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opserve.calls.call import Call
from opserve.calls.caller import Caller
from opserve.calls.deadlines import Deadline
from opserve.calls.dispatch import Dispatcher, Result, reply_fields
from opserve.http.exchange import Exchange, Reply
from opserve.http.formats import Replier, server_timing
from opserve.memory import Block
from opserve.pool.ticket import Outcome, Ticket
from opserve.worker.jobs import Access, Job
from opserve_client.wire import arrow_decode, arrow_encode
from opserve_client.wire.message import ARROW_STREAM, JSON, Array, Message, Ref
from opserve_kernels.cache import Cache
from opserve_kernels.dtypes import NUMPY_DTYPES, spec_of

MAX_JSON_BYTES = 1 << 15
REMEMBERED_BYTES, _ENTRY_BYTES = 1 << 20, 1024  # of descriptions, and what each costs beyond that
MAX_SEEN = 4096
# The one part of a URL that changes at each step of a loop.
_VERSION_QUERY = re.compile(rb"if_version=([0-9]{1,18})")


class Arrival(NamedTuple):
    body: Block
    description: bytes | None
    key: Hashable
    if_version: int | None  # if the query holds that alone

    @classmethod
    def of(cls, exchange: Exchange, body: Block, sent: str, wanted: str) -> "Arrival":
        view, query, version = body.view, exchange.scope["query_string"], None
        if sent != JSON:
            description = arrow_decode.header_of(view)
        else:
            description = bytes(view) if len(view) <= MAX_JSON_BYTES else None
        if len(query) > _ENTRY_BYTES:
            description = None
        if query and (match := _VERSION_QUERY.fullmatch(query)):
            query, version = None, int(match[1])
        key = exchange.op, query, sent, wanted, description, len(view)
        return cls(body, description, key, version)


class Repeat:
    def __init__(
        self, dispatcher: Dispatcher, call: Call, result: Result, body: Block, replier: Replier
    ) -> None:
        self.is_stale = False  # its workspace's tensors have changed shape
        self._dispatcher = dispatcher
        refs = {name: t for name, t in call.tensors.items() if isinstance(t, Ref)}
        self._call, self._attrs = replace(call, tensors=refs), call.attrs_as_used()
        self._shapes = {n: t.shape for n, t in call.tensors.items() if not isinstance(t, Ref)}
        self._run, ticket = result.job, result.ticket
        is_plain_op = call.graph.is_single_op and not result.workspace
        self._job: Job = pickle.dumps(self._run) if is_plain_op else self._run
        self._placement, self._cost = ticket.placement, ticket.cost
        self._inputs = [
            (name, at - body.offset, size, dtype)
            for name, (_, at, size, dtype) in ticket.inputs.items()
        ]
        self._specs = {name: spec_of(array) for name, array in result.outputs.items()}
        self._outputs = [
            (call.outputs[n], s.nbytes, s.size, s.dtype) for n, s in self._specs.items()
        ]
        self._format = replier.media_type, replier.layout, replier.as_lists
        self._heads: dict[tuple[str, str], bytes] = {}  # of Arrow replies, by device and back end

    async def answer(self, arrival: Arrival, exchange: Exchange, caller: Caller) -> Reply:
        options = self._call.options
        self._dispatcher.pool.check_device(options.device)
        exchange.end_stage("decode")
        if self._run.access:
            return await self._answer_in_workspace(self._run.access, arrival, exchange, caller)
        async with Deadline(options.timeout):
            data, outcome = await self._submit(self._job, arrival.body, caller)
        exchange.record_work(outcome)
        if head := self._heads.get(place := (outcome.device, outcome.backend)):
            stream = arrow_encode.whole_stream(head, data)
            return Reply(stream, ARROW_STREAM, 200, server_timing(exchange))
        arrays, fields = self._arrays(data), reply_fields(self._attrs, outcome, None)
        if self._format[0] == ARROW_STREAM and 0 < len(arrays) <= arrow_encode.MAX_KNOWN_COLUMNS:
            self._heads[place] = arrow_encode.whole_head(arrays, fields)
        return await Replier(*self._format, caller.arena).encode(arrays, fields, exchange)

    async def _answer_in_workspace(
        self, checked: Access, arrival: Arrival, exchange: Exchange, caller: Caller
    ) -> Reply:
        options, replier = self._call.options, Replier(*self._format, caller.arena)
        version = options.if_version if arrival.if_version is None else arrival.if_version
        opened = self._dispatcher.workspaces.open(checked.workspace, caller, version)
        async with Deadline(options.timeout), opened as space:
            if is_current := (access := space.access).layout == checked.layout:
                job = self._run._replace(access=access)
                data, outcome = await self._submit(job, arrival.body, caller)
                space.update(outcome.answer)
                arrays, is_current = self._arrays(data), not outcome.answer.is_stale
            if not is_current:  # it is checked afresh, in the same turn
                self.is_stale = True
                call = self._call_on(arrival.body)
                arrays, outcome, *_ = await self._dispatcher.run_in(
                    space, call, caller, replier.check
                )
        exchange.record_work(outcome)
        return await replier.encode(arrays, reply_fields(self._attrs, outcome, space), exchange)

    async def _submit(
        self, job: Job, body: Block, caller: Caller
    ) -> tuple[list[memoryview], Outcome]:
        arena, inputs, outputs, data = caller.arena, {}, {}, []
        if self._format[0] == JSON:
            Replier(*self._format, arena).check(self._specs)
        for name, at, size, dtype in self._inputs:
            inputs[name] = body.buffer, body.offset + at, size, dtype
        for name, nbytes, size, dtype in self._outputs:
            buffer, at, view = arena.take(nbytes)
            outputs[name] = buffer, at, size, dtype
            data.append(view)
        ticket = Ticket(job, self._placement, arena, caller.owner, inputs, outputs, self._cost)
        return data, await caller.submit(self._dispatcher.pool, ticket)

    def _arrays(self, data: list[memoryview]) -> dict[str, Array]:
        return {
            name: np.ndarray(shape, NUMPY_DTYPES[dtype], view)
            for (name, (dtype, shape)), view in zip(self._specs.items(), data, strict=True)
        }

    def _call_on(self, body: Block) -> Call:
        arrays: dict[str, Array] = {
            name: np.ndarray(self._shapes[name], NUMPY_DTYPES[dtype], body.view, at)
            for name, at, _, dtype in self._inputs
        }
        return replace(self._call, tensors={**arrays, **self._call.tensors})


def _is_decided_by_key(arrival: Arrival, request: Message, call: Call, result: Result) -> bool:
    buffer, start, view = arrival.body
    return (
        (arrow_decode.is_known(view) or len(arrival.description or b"") == len(view))
        and all(
            size and number == buffer and 0 <= at - start < len(view)
            for number, at, size, _ in result.ticket.inputs.values()
        )
        and len(call.outputs) == len(result.ticket.outputs)
        and not any(attrs.has_drawn_seed for attrs in call.attrs)
        and (arrival.if_version is None or "if_version" not in request.fields)
    )


class Repeats(Cache[Repeat]):
    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(REMEMBERED_BYTES)
        self._dispatcher = dispatcher
        self._seen: set[int] = set()

    def remember(
        self, arrival: Arrival, request: Message, call: Call, result: Result, replier: Replier
    ) -> None:
        """Only at the second sight, or a loop that counts its steps would push all else out."""
        if arrival.description is None:
            return
        if (mark := hash(arrival.key)) not in self._seen:
            if len(self._seen) >= MAX_SEEN:
                self._seen.clear()
            self._seen.add(mark)
        elif _is_decided_by_key(arrival, request, call, result):
            repeat = Repeat(self._dispatcher, call, result, arrival.body, replier)
            self.put(arrival.key, repeat, _ENTRY_BYTES + len(arrival.description))
