"""A cache of prepared calls, for requests that differ only in their tensors' values.

A request's description means its Arrow header, or its JSON. Two requests with the same URL, formats
and description are prepared alike, so the second need not even be decoded.
"""

import re
from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import NamedTuple

from opserve.calls.call import Call
from opserve.calls.dispatch import KnownCall, Result
from opserve.calls.prepare import Prepared
from opserve.calls.stored import needs_of
from opserve.http.exchange import Exchange
from opserve.memory import Block, Lease
from opserve.protocol.link import Place
from opserve.schema.envelopes import Computing
from opserve_client.wire import arrow_decode
from opserve_client.wire.message import JSON, Message
from opserve_kernels.cache import Cache
from opserve_kernels.dtypes import ITEM_BYTES

# The cache's size. The largest graph takes about a third of it.
REMEMBERED_BYTES = 64 << 20
# What Python's objects take: for an entry, for a tensor, and for each byte of pickled attributes.
_ENTRY_BYTES, _TENSOR_BYTES, _ATTRS_FACTOR = 8192, 512, 16
MAX_OP_JSON_BYTES = 1 << 15  # a longer one holds tensors
MAX_CONSTANT_BYTES = 1 << 18
MAX_QUERY_BYTES = 1024
MAX_SEEN = 4096
# The parts of a URL that change at each step of a loop. An op's offset is one of its attributes.
_VERSION_QUERY = re.compile(rb"if_version=(?P<if_version>[0-9]{1,18})")
_STEP_QUERY = re.compile(rb"offset=(?P<offset>[0-9]{1,9})(&" + _VERSION_QUERY.pattern + rb")?")
_BASE64_DATA = re.compile(rb'"data"\s{0,64}:\s{0,64}"[A-Za-z0-9+/_-]{64}')

Offsets = list[tuple[str, int, int, str]]  # each input's name, offset, elements and dtype


def _has_base64(body: memoryview) -> bool:
    """Whether a long body's length is due to its tensors, so that it is not worth copying."""
    return len(body) > MAX_OP_JSON_BYTES and _BASE64_DATA.search(body) is not None


class Arrival(NamedTuple):
    body: Block
    description: bytes | None
    key: Hashable
    counters: Mapping[str, int]  # `if_version` and a graph's `offset`, if the query has only those
    may_hold_constants: bool  # tensors that are part of the description, such as a graph's numbers

    @classmethod
    def of(cls, exchange: Exchange, body: Block, sent: str, wanted: str) -> "Arrival":
        view, query, counters = body.view, exchange.scope["query_string"], {}
        if len(query) > MAX_QUERY_BYTES:
            description = None
        elif sent != JSON:
            description = arrow_decode.header_of(view)
        elif exchange.op:
            description = bytes(view) if len(view) <= MAX_OP_JSON_BYTES else None
        else:
            is_data = len(view) > arrow_decode.MAX_HEADER_BYTES or _has_base64(view)
            description = None if is_data else bytes(view)
        if query and (
            match := _VERSION_QUERY.fullmatch(query)
            or (not exchange.op and _STEP_QUERY.fullmatch(query))
        ):
            query, counters = None, {n: int(text) for n, text in match.groupdict().items() if text}
        # Teams see different stored ops, so they share no entry.
        place = exchange.team.owner, exchange.scope["path"]
        key = *place, query, *counters, sent, wanted, description, len(view)
        # The tensors in one op's JSON are its data, which seldom come twice.
        return cls(body, description, key, counters, not (query or (exchange.op and sent == JSON)))


class _Inputs(NamedTuple):
    """The offsets of the inputs in any request that has a given description."""

    in_body: Offsets
    in_constants: Offsets
    constants: bytearray

    @classmethod
    def of(cls, places: Mapping[str, Place], arrival: Arrival, lease: Lease) -> "_Inputs | None":
        """Locate the inputs, or return None if too much of their data lies outside the body."""
        found, body = cls([], [], bytearray()), arrival.body
        room = MAX_CONSTANT_BYTES if arrival.may_hold_constants else 0
        for name, (number, at, size, dtype) in places.items():
            if size and number == body.buffer and 0 <= at - body.offset < len(body.view):
                found.in_body.append((name, at - body.offset, size, dtype))
                continue
            nbytes = size * ITEM_BYTES[dtype]
            if len(found.constants) + nbytes > room:
                return None
            found.in_constants.append((name, len(found.constants), size, dtype))
            if size:
                view = next(buffer.view for buffer in lease.buffers if buffer.number == number)
                found.constants.extend(bytes(view[at : at + nbytes]) + bytes(-nbytes % 8))
        return found

    def places(self, body: Block, lease: Lease) -> dict[str, Place]:
        buffer, start, _ = body
        places = {name: (buffer, start + at, size, dtype) for name, at, size, dtype in self.in_body}
        if self.in_constants:
            buffer, start, view = lease.take(len(self.constants))
            view[:] = self.constants
            for name, at, size, dtype in self.in_constants:
                places[name] = buffer, start + at, size, dtype
        return places


class Repeat:
    def __init__(self, prepared: Prepared, inputs: _Inputs, call: Call, *, as_lists: bool) -> None:
        # An entry that uses stored ops is valid only until any stored op changes.
        self.needs, self.snapshot_number = needs_of(call), call.snapshot.number
        self.stored = (
            call.snapshot.label(call.graph.nodes[0].op) if call.graph.is_single_op else None
        )
        self.as_lists = as_lists
        self.is_stale = False  # set when something that its checks assumed has changed
        self.reply_heads: dict[tuple[str, str], bytes] = {}  # in Arrow, by device and back end
        self._prepared = prepared
        self._inputs = inputs
        # A graph's own fields would keep all its nodes alive.
        common = {name: getattr(call.options, name) for name in Computing.model_fields}
        self._options = Computing.model_construct(**common)

    def call(
        self, arrival: Arrival, lease: Lease, decode: Callable[[], Awaitable[Call]]
    ) -> KnownCall:
        options = self._options
        if (version := arrival.counters.get("if_version")) is not None:
            options = options.model_copy(update={"if_version": version})
        offset = arrival.counters.get("offset", self._prepared.offset)
        inputs = self._inputs.places(arrival.body, lease)
        return KnownCall(self._prepared, inputs, options, decode, offset)


class Repeats(Cache[Repeat]):
    def __init__(self) -> None:
        super().__init__(REMEMBERED_BYTES)
        self._seen: set[int] = set()

    def remember(
        self,
        arrival: Arrival,
        request: Message,
        call: Call,
        result: Result,
        lease: Lease,
        *,
        as_lists: bool,
    ) -> None:
        """Cache a call the second time that it is seen, so one-off calls do not evict the rest."""
        description, view = arrival.description, arrival.body.view
        if description is None:
            return
        if (mark := hash(arrival.key)) not in self._seen:
            if len(self._seen) >= MAX_SEEN:
                self._seen.clear()
            self._seen.add(mark)
            return
        is_described = len(description) == len(view) or arrow_decode.is_known(view)
        if not (is_described and arrival.counters.keys().isdisjoint(request.fields)):
            return
        if (inputs := _Inputs.of(result.inputs, arrival, lease)) is None:
            return
        prepared, job = result.prepared, result.prepared.job
        tensors = len(result.inputs) + len(job.refs) + len(job.keep) + len(prepared.specs)
        weight = (
            _ENTRY_BYTES
            + len(description)
            + len(inputs.constants)
            + len(job.structure)
            + _ATTRS_FACTOR * len(job.attrs)
            + _TENSOR_BYTES * tensors
        )
        self.put(arrival.key, Repeat(prepared, inputs, call, as_lists=as_lists), weight)
