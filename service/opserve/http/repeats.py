"""Calls that repeat an earlier one but for their tensors' values, as most of a program's calls do.

Two calls with the same URL, formats and description (an Arrow header, or JSON with no tensors)
are checked and planned alike. So a repeat goes from its body straight to a worker.
"""

import pickle
import re
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from opserve.calls.call import Call
from opserve.calls.caller import Caller
from opserve.calls.deadlines import Deadline
from opserve.calls.dispatch import Result, reply_fields
from opserve.calls.workspaces import OpenWorkspace, Workspaces
from opserve.http.exchange import Exchange, Reply
from opserve.http.formats import Replier, server_timing
from opserve.memory import Block
from opserve.pool.base import Pool
from opserve.pool.ticket import Outcome, Ticket
from opserve.worker.jobs import Access, Job
from opserve_client.wire import arrow_decode, arrow_encode
from opserve_client.wire.message import ARROW_STREAM, JSON, Message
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
    def __init__(self, call: Call, result: Result, body: Block, replier: Replier) -> None:
        self._options, self._attrs = call.options, call.attrs_as_used()
        self._run, ticket = result.job, result.ticket
        self._job: Job = pickle.dumps(self._run) if call.graph.is_single_op else self._run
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
        self._has_fixed_head = replier.media_type == ARROW_STREAM and not result.workspace
        self._heads: dict[tuple[str, str], bytes] = {}  # by device and back end

    async def answer(
        self, arrival: Arrival, exchange: Exchange, caller: Caller, pool: Pool, spaces: Workspaces
    ) -> Reply | None:
        """None, with nothing done, if its workspace's tensors have changed shape since."""
        options, arena, body = self._options, caller.arena, arrival.body
        pool.check_device(options.device)
        if self._format[0] == JSON:
            Replier(*self._format, arena).check(self._specs)
        inputs, outputs, data = {}, {}, []
        for name, at, size, dtype in self._inputs:
            inputs[name] = body.buffer, body.offset + at, size, dtype
        for name, nbytes, size, dtype in self._outputs:
            buffer, at, view = arena.take(nbytes)
            outputs[name] = buffer, at, size, dtype
            data.append(view)
        exchange.end_stage("decode")
        ticket = Ticket(
            self._job, self._placement, arena, caller.owner, inputs, outputs, self._cost
        )
        space = None
        async with Deadline(options.timeout):
            if (access := self._run.access) is None:
                outcome = await caller.submit(pool, ticket)
            else:
                version = options.if_version if arrival.if_version is None else arrival.if_version
                now = Access(access.workspace, caller.request_id, version, access.layout)
                ticket.job = self._run._replace(access=now)
                async with spaces.open(access.workspace, caller, version) as space:
                    outcome = await caller.submit(pool, ticket)
                    space.update(outcome.answer)
        if outcome.answer.is_stale:
            return None
        exchange.record_work(outcome)
        if head := self._heads.get((outcome.device, outcome.backend)):
            body_out = arrow_encode.whole_stream(head, data)
            return Reply(body_out, ARROW_STREAM, 200, server_timing(exchange))
        return await self._encode(data, outcome, space, exchange, Replier(*self._format, arena))

    async def _encode(
        self,
        data: list[memoryview],
        outcome: Outcome,
        space: OpenWorkspace | None,
        exchange: Exchange,
        replier: Replier,
    ) -> Reply:
        arrays = {
            name: np.ndarray(shape, NUMPY_DTYPES[dtype], view)
            for (name, (dtype, shape)), view in zip(self._specs.items(), data, strict=True)
        }
        fields = reply_fields(self._attrs, outcome, space)
        if self._has_fixed_head and 0 < len(arrays) <= arrow_encode.MAX_KNOWN_COLUMNS:
            self._heads[outcome.device, outcome.backend] = arrow_encode.whole_head(arrays, fields)
        return await replier.encode(arrays, fields, exchange)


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
    def __init__(self) -> None:
        super().__init__(REMEMBERED_BYTES)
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
            repeat = Repeat(call, result, arrival.body, replier)
            self.put(arrival.key, repeat, _ENTRY_BYTES + len(arrival.description))
