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
from opserve.pool.base import Pool
from opserve.pool.ticket import Placement, Ticket
from opserve.worker.jobs import Rerun
from opserve_client.wire import arrow_decode, arrow_encode
from opserve_client.wire.message import ARROW_STREAM
from opserve_kernels.dtypes import Spec, spec_of

MAX_REMEMBERED = 512


def key_of(exchange: Exchange, body: memoryview) -> Hashable:
    header = arrow_decode.known_header(body)
    return header and (exchange.op, exchange.scope["query_string"], header, len(body))


@dataclass
class Repeat:
    job: Rerun
    placement: Placement
    timeout: float
    cost: float
    inputs: dict[str, tuple[int, np.dtype[Any], int]]  # the size, dtype and place in the body
    outputs: dict[str, Spec]
    attrs: dict[str, Any]
    reply_names: list[str]
    reply_heads: dict[tuple[str, str], bytes]  # by device and back end

    @classmethod
    def of(cls, call: Call, result: Result, body: memoryview) -> "Repeat | None":
        """None if anything but the key decides what the call does."""
        ticket, start = result.ticket, np.frombuffer(body, np.uint8).ctypes.data
        inputs = {n: (a.size, a.dtype, a.ctypes.data - start) for n, a in ticket.inputs.items()}
        in_body = all(0 <= at < len(body) for *_, at in inputs.values())
        has_plain_outputs = len(call.outputs) == len(ticket.outputs) > 0
        if not (in_body and has_plain_outputs) or result.workspace or call.attrs[0].has_drawn_seed:
            return None
        return cls(
            Rerun(pickle.dumps(ticket.job)),
            ticket.placement,
            call.options.timeout,
            ticket.cost,
            inputs,
            {name: spec_of(array) for name, array in ticket.outputs.items()},
            call.attrs[0].as_used(),
            list(call.outputs),
            {},
        )

    async def answer(
        self, body: memoryview, exchange: Exchange, caller: Caller, pool: Pool
    ) -> Reply:
        pool.check_device(self.placement.device)
        arena = caller.arena
        inputs = {
            name: np.ndarray(n, dtype, body, at) for name, (n, dtype, at) in self.inputs.items()
        }
        outputs = {name: arena.empty(*spec) for name, spec in self.outputs.items()}
        ticket = Ticket(self.job, self.placement, arena, caller.owner, inputs, outputs, self.cost)
        exchange.end_stage("decode")
        async with deadline(self.timeout):
            outcome = await caller.submit(pool, ticket)
        exchange.record_work(outcome)
        place = outcome.device, outcome.backend
        if place not in self.reply_heads:
            named = dict(zip(self.reply_names, outputs.values(), strict=True))
            fields = {"attrs": self.attrs, "device": outcome.device, "backend": outcome.backend}
            self.reply_heads[place] = arrow_encode.whole_head(named, fields)
        reply = arrow_encode.whole_stream(self.reply_heads[place], outputs.values())
        return Reply(reply, ARROW_STREAM, 200, server_timing(exchange))


class Repeats(dict[Hashable, Repeat]):
    def remember(self, key: Hashable, call: Call, result: Result, body: memoryview) -> None:
        if key and (repeat := Repeat.of(call, result, body)):
            if len(self) >= MAX_REMEMBERED:
                self.clear()
            self[key] = repeat
