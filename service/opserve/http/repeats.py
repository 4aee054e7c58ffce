"""Calls that repeat an earlier one but for their tensors' values, as most of a program's calls do.

Two whole-layout Arrow calls with the same URL and Arrow header are checked, planned and described
alike. So the second goes from its body straight to a worker, and reuses the reply's header.
"""

import pickle
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opserve.calls.call import Call
from opserve.calls.caller import Caller, deadline
from opserve.calls.dispatch import Result
from opserve.http.exchange import Exchange, Reply
from opserve.http.formats import server_timing
from opserve.memory import Block
from opserve.pool.base import Pool
from opserve.pool.ticket import Placement, Ticket
from opserve.worker.jobs import Rerun
from opserve.worker.link import Place
from opserve_client.wire import arrow_decode, arrow_encode
from opserve_client.wire.message import ARROW_STREAM
from opserve_kernels.dtypes import NUMPY_DTYPES, Spec, spec_of

MAX_REMEMBERED = 512


def key_of(exchange: Exchange, body: memoryview) -> Hashable:
    return exchange.op, exchange.scope["query_string"], arrow_decode.header_of(body), len(body)


@dataclass
class Repeat:
    job: Rerun
    placement: Placement
    timeout: float
    cost: float
    inputs: dict[str, Place]  # with offsets from the start of the body
    outputs: dict[str, tuple[int, int, str]]  # the bytes, elements and dtype
    attrs: dict[str, Any]
    reply_specs: dict[str, Spec]
    reply_heads: dict[tuple[str, str], bytes]  # by device and back end

    @classmethod
    def of(cls, call: Call, result: Result, body: Block) -> "Repeat | None":
        """None if anything but the key decides what the call does."""
        ticket = result.ticket
        inputs = {
            name: (buffer, at - body.offset, size, dtype)
            for name, (buffer, at, size, dtype) in ticket.inputs.items()
        }
        in_body = all(
            buffer == body.buffer and 0 <= at < len(body.view) and size
            for buffer, at, size, _ in inputs.values()
        )
        has_plain_outputs = len(call.outputs) == len(ticket.outputs) > 0
        if not (in_body and has_plain_outputs) or result.workspace or call.attrs[0].has_drawn_seed:
            return None
        specs = {name: spec_of(array) for name, array in result.outputs.items()}
        return cls(
            pickle.dumps(ticket.job),
            ticket.placement,
            call.options.timeout,
            ticket.cost,
            inputs,
            {call.outputs[name]: (s.nbytes, s.size, s.dtype) for name, s in specs.items()},
            call.attrs[0].as_used(),
            specs,
            {},
        )

    async def answer(self, body: Block, exchange: Exchange, caller: Caller, pool: Pool) -> Reply:
        pool.check_device(self.placement.device)
        arena, inputs, outputs, data = caller.arena, {}, {}, []
        for name, (_, at, size, dtype) in self.inputs.items():
            inputs[name] = body.buffer, body.offset + at, size, dtype
        for name, (nbytes, size, dtype) in self.outputs.items():
            buffer, at, view = arena.take(nbytes)
            outputs[name] = buffer, at, size, dtype
            data.append(view)
        ticket = Ticket(self.job, self.placement, arena, caller.owner, inputs, outputs, self.cost)
        exchange.end_stage("decode")
        async with deadline(self.timeout):
            outcome = await caller.submit(pool, ticket)
        exchange.record_work(outcome)
        place = outcome.device, outcome.backend
        if place not in self.reply_heads:
            arrays = {
                name: np.ndarray(shape, NUMPY_DTYPES[dtype], view)
                for (name, (dtype, shape)), view in zip(self.reply_specs.items(), data, strict=True)
            }
            fields = {"attrs": self.attrs, "device": outcome.device, "backend": outcome.backend}
            self.reply_heads[place] = arrow_encode.whole_head(arrays, fields)
        reply = arrow_encode.whole_stream(self.reply_heads[place], data)
        return Reply(reply, ARROW_STREAM, 200, server_timing(exchange))


class Repeats(dict[Hashable, Repeat]):
    def remember(self, exchange: Exchange, call: Call, result: Result, body: Block) -> None:
        if arrow_decode.is_known(body.view) and (repeat := Repeat.of(call, result, body)):
            if len(self) >= MAX_REMEMBERED:
                self.clear()
            self[key_of(exchange, body.view)] = repeat
