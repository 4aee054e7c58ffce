"""POST /ops/{name} and POST /graph."""

import functools
from typing import Any

from starlette.routing import Route

from opserve.calls.call import Call, graph_call, op_call
from opserve.calls.caller import Caller
from opserve.calls.dispatch import LONG_GRAPH, Result
from opserve.calls.envelopes import GraphFields, OpFields
from opserve.http import formats, repeats
from opserve.http.bodies import read_body
from opserve.http.endpoint import Service, route
from opserve.http.exchange import Exchange, Reply
from opserve.http.query import Query, given_fields
from opserve.offload import run_work
from opserve.problems import ProblemError, invalid
from opserve_client.wire.message import ARROW_STREAM, Message
from opserve_kernels.errors import unknown_name
from opserve_kernels.ops import OPS
from opserve_kernels.record import Op

OP_PATH = "/ops/{name}"


def known_op(name: str) -> Op:
    if name not in OPS:
        raise ProblemError("unknown_op", unknown_name("op", name, OPS))
    return OPS[name]


def _formats(exchange: Exchange) -> tuple[str, str]:
    sent = formats.request_format(exchange.header(b"content-type"))
    return sent, formats.reply_format(exchange.header(b"accept"), sent)


async def call_op(service: Service, exchange: Exchange, caller: Caller) -> Reply:
    op = known_op(exchange.scope["path_params"]["name"])
    exchange.op = op.name
    sent, wanted = _formats(exchange)
    body = await read_body(exchange, caller.arena)
    may_repeat = sent == wanted == ARROW_STREAM
    if may_repeat and (repeat := service.repeats.get(repeats.key_of(exchange, body.view))):
        return await repeat.answer(body, exchange, caller, service.pool)
    query = Query.of(exchange)
    required = query.unbound_inputs(op)
    message = await formats.decode(body.view, sent, caller.arena, query.columns(required))
    attrs = [pair for pair in query.pairs if pair[0] not in OpFields.model_fields]
    others = [pair for pair in query.pairs if pair[0] in OpFields.model_fields]
    fields = OpFields.parse([*given_fields(message.fields), *others])
    call = op_call(op, query.bind(message.tensors, required), fields, attrs)
    result, reply = await _answer(service, exchange, caller, call, message, wanted)
    if may_repeat:
        service.repeats.remember(exchange, call, result, body)
    return reply


async def call_graph(service: Service, exchange: Exchange, caller: Caller) -> Reply:
    sent, wanted = _formats(exchange)
    query = Query.of(exchange)
    body = await read_body(exchange, caller.arena)
    message = await formats.decode(body.view, sent, caller.arena, query.columns())
    if message.layout != "whole":
        raise invalid(
            "body: expected the whole layout for a graph, with its nodes under the schema metadata "
            "key opserve, got a table of rows"
        )
    fields = GraphFields.parse([*given_fields(message.fields), *query.pairs])
    build = functools.partial(
        graph_call, query.bind(message.tensors), fields, service.settings.max_nodes
    )
    call = await run_work(
        caller.arena, build, is_long=len(fields.nodes) + len(message.tensors) > LONG_GRAPH
    )
    _, reply = await _answer(service, exchange, caller, call, message, wanted)
    return reply


async def _answer(
    service: Service, exchange: Exchange, caller: Caller, call: Call, request: Message, wanted: str
) -> tuple[Result, Reply]:
    encoding = call.options.encoding
    as_lists = encoding == "list" if encoding else request.all_lists
    replier = formats.Replier(wanted, request.layout, as_lists, caller.arena)
    result = await service.compute(call, exchange, caller, replier.check)
    outputs, outcome, workspace, _ = result
    attrs = [attrs.as_used() for attrs in call.attrs]
    fields: dict[str, Any] = {
        "attrs": attrs[0] if call.graph.is_single_op else attrs,
        "device": outcome.device,
        "backend": outcome.backend,
    }
    if workspace and workspace.state:
        fields["version"] = workspace.state.version
    return result, await replier.encode(outputs, fields, exchange)


def routes(service: Service) -> list[Route]:
    return [
        route(service, "POST", OP_PATH, call_op),
        route(service, "POST", "/graph", call_graph),
    ]
