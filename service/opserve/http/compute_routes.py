"""POST /ops/{name} and POST /graph."""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

from starlette.routing import Route

from opserve.caller import Caller
from opserve.calls.call import Call, graph_call, names_in, op_call
from opserve.calls.dispatch import Result
from opserve.calls.prepare import LONG_GRAPH
from opserve.calls.texts import text_op_of
from opserve.http import formats, text_routes
from opserve.http.bodies import read_body
from opserve.http.endpoint import Service, route
from opserve.http.events import EVENT_STREAM, Events, EventWriter
from opserve.http.exchange import Exchange, Reply
from opserve.http.query import Query, given_fields, refuse_loose_inputs
from opserve.http.repeats import Arrival
from opserve.http.text_routes import TextRequest
from opserve.offload import run_work
from opserve.problems import invalid
from opserve.schema.envelopes import GraphFields, OpFields
from opserve.store.snapshot import plain_name
from opserve_client.wire import arrow_encode
from opserve_client.wire.message import ARROW_STREAM, JSON, Array, Message

Read = tuple[Message, Call] | TextRequest
Reader = Callable[[Service, Exchange, Caller, memoryview, str], Awaitable[Read]]


async def call_op(service: Service, exchange: Exchange, caller: Caller) -> Reply | EventWriter:
    """Handle POST /ops/{name}. A stored op's version is chosen after the body has arrived."""
    name, store = exchange.scope["path_params"]["name"], service.store
    op = store.builtin.ops.get(name) or store.view(exchange.team).ops.get(name)
    exchange.op = plain_name((op or (await store.latest(exchange.team)).find(name)).name)
    if _wants_events(exchange):
        return functools.partial(_answer_in_events, service, caller, _read_op)
    return await _answer(service, exchange, caller, _read_op)


async def call_graph(service: Service, exchange: Exchange, caller: Caller) -> Reply | EventWriter:
    if _wants_events(exchange):
        return functools.partial(_answer_in_events, service, caller, _read_graph)
    return await _answer(service, exchange, caller, _read_graph)


def _wants_events(exchange: Exchange) -> bool:
    return exchange.header(b"accept").lower() == EVENT_STREAM


async def _answer_in_events(service: Service, caller: Caller, read: Reader, events: Events) -> None:
    async def pass_on(lines: AsyncIterator[object]) -> None:
        async for line in lines:
            await events.add(b"kernel", Reply.of_json(line).body)

    reply = await _answer(service, events.exchange, caller._replace(read_kernels=pass_on), read)
    await events.end_with(b"reply", reply.body)


async def _answer(service: Service, exchange: Exchange, caller: Caller, read: Reader) -> Reply:
    sent = formats.request_format(exchange.header(b"content-type"))
    wanted = JSON if caller.read_kernels else formats.reply_format(exchange.header(b"accept"), sent)
    arrival = Arrival.of(exchange, await read_body(exchange, caller.lease), sent, wanted)
    lease, body = caller.lease, arrival.body.view
    repeat = service.repeats.get(arrival.key)
    if repeat and repeat.needs:
        snapshot = await service.store.latest(caller.team)
        repeat.is_stale |= snapshot.number != repeat.snapshot_number
        if not repeat.is_stale:
            service.store.use(lease, repeat.needs)
            exchange.stored = repeat.stored
    if repeat is None or repeat.is_stale:
        if isinstance(found := await read(service, exchange, caller, body, sent), TextRequest):
            return await text_routes.answer(service, exchange, caller, found, wanted)
        request, call = found
        encoding = call.options.encoding
        as_lists = encoding == "list" if encoding else request.all_lists
        replier = formats.Replier(wanted, request.layout, as_lists, lease)
        if call.is_dry_run:
            specs = await service.dispatcher.describe(call, caller)
            values = {name: {"dtype": s.dtype, "shape": s.shape} for name, s in specs.items()}
            return await replier.encode({}, {"values": values}, exchange)
        result = await service.compute(call, exchange, caller, replier.check)
        service.repeats.remember(arrival, request, call, result, lease, as_lists=as_lists)
        return await replier.encode(result.outputs, _reply_fields(exchange, result), exchange)

    async def decode_afresh() -> Call:
        repeat.is_stale = True
        again = await read(service, exchange, caller, body, sent)
        assert not isinstance(again, TextRequest)  # the same description had tensors
        return again[1]

    replier = formats.Replier(wanted, "whole", repeat.as_lists, lease)
    known = repeat.call(arrival, lease, decode_afresh)
    if repeat.as_lists:  # the memory for lists is reserved for each request
        replier.check(known.prepared.specs)
    result = await service.compute(known, exchange, caller, replier.check)
    worker = result.outcome.device, result.outcome.backend
    if head := repeat.reply_heads.get(worker):
        stream = arrow_encode.whole_stream(head, result.data.values())
        return Reply(stream, ARROW_STREAM, 200, formats.server_timing(exchange))
    outputs, fields = result.outputs, _reply_fields(exchange, result)
    if (
        wanted == ARROW_STREAM
        and "offset" not in arrival.counters
        and _has_one_head(result, outputs)
    ):
        repeat.reply_heads[worker] = arrow_encode.whole_head(outputs, fields)
    return await replier.encode(outputs, fields, exchange)


def _has_one_head(result: Result, outputs: Mapping[str, Array]) -> bool:
    """Whether all Arrow replies to this call have the same header, so that it can be cached."""
    is_profiled = result.outcome.answer.profile is not None
    varies = result.workspace or result.prepared.attrs.drawn or is_profiled
    return not varies and len(outputs) == len(result.data) and arrow_encode.is_plain(outputs)


def _reply_fields(exchange: Exchange, result: Result) -> dict[str, object]:
    by_node, outcome, space = result.prepared.attrs.by_node, result.outcome, result.workspace
    attrs = by_node[0] if exchange.op else by_node
    fields: dict[str, object] = {
        "attrs": attrs,
        "device": outcome.device,
        "backend": outcome.backend,
    }
    if exchange.stored:
        fields["op"] = exchange.stored
    if space and space.state:
        fields["version"] = space.state.version
    if outcome.answer.kept is not None:
        fields["kept"] = outcome.answer.kept
    if outcome.answer.profile is not None:
        fields["profile"] = outcome.answer.profile
    return fields


async def _read_op(
    service: Service, exchange: Exchange, caller: Caller, body: memoryview, sent: str
) -> Read:
    name, query = exchange.scope["path_params"]["name"], Query.of(exchange)
    lease = caller.lease
    snapshot = await service.store.pin(lease, [name], caller.team)
    if model := text_op_of(snapshot, snapshot.find(name).name):
        exchange.stored, message = (
            model.label,
            await text_routes.decode(model, body, sent, query, caller),
        )
        if text_routes.has_text(message, query):
            return text_routes.request_of(model, message, query)
    required = query.unbound_inputs(snapshot.find(name))
    if not model:
        message = await formats.decode(body, sent, lease, query.columns(required))
    if others_named := names_in(message.tensors):
        snapshot = await service.store.pin(lease, [name, *others_named], caller.team)
    op = snapshot.find(name)
    refuse_loose_inputs(message.fields, op.inputs)
    attrs = [pair for pair in query.pairs if pair[0] not in OpFields.model_fields]
    others = [pair for pair in query.pairs if pair[0] in OpFields.model_fields]
    fields = OpFields.parse([*given_fields(message.fields), *others])
    tensors = query.bind(message.tensors, required)
    exchange.stored = snapshot.label(op.name)
    call = op_call(snapshot, op, tensors, fields, attrs)
    await service.holds.add(snapshot, fields, [name, *others_named], caller)
    return message, call


async def _read_graph(
    service: Service, exchange: Exchange, caller: Caller, body: memoryview, sent: str
) -> tuple[Message, Call]:
    lease, query = caller.lease, Query.of(exchange)
    message = await formats.decode(body, sent, lease, query.columns())
    if message.layout != "whole":
        raise invalid(
            "body: expected the whole layout for a graph, with its nodes under the schema metadata "
            "key opserve, got a table of rows"
        )
    fields = GraphFields.parse([*given_fields(message.fields), *query.pairs])
    tensors = query.bind(message.tensors)
    is_long = len(fields.nodes) + len(message.tensors) > LONG_GRAPH
    names = await run_work(lease, lambda: names_in(tensors, fields.nodes), is_long=is_long)
    snapshot = await service.store.pin(lease, names, caller.team)
    build = functools.partial(graph_call, snapshot, tensors, fields, service.settings.max_nodes)
    call = await run_work(lease, build, is_long=is_long)
    await service.holds.add(snapshot, fields, names, caller)
    return message, call


def routes(service: Service) -> list[Route]:
    return [
        route(service, "POST", "/ops/{name}", call_op),
        route(service, "POST", "/graph", call_graph),
    ]
