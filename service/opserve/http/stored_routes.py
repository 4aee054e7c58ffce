"""PUT and DELETE /ops/{name}, and GET /ops/{name}/weights."""

import re

from starlette.routing import Route

from opserve.calls.call import copy_call
from opserve.calls.caller import Caller
from opserve.calls.deadlines import Deadline
from opserve.calls.envelopes import Computing, Storing, Waiting, WeightsFields
from opserve.catalog import describe_in
from opserve.http import formats
from opserve.http.bodies import read_body
from opserve.http.endpoint import Service, route
from opserve.http.exchange import NO_CONTENT, Exchange, Reply
from opserve.http.query import Query, given_fields
from opserve.offload import run_work
from opserve.problems import ProblemError, invalid
from opserve.store.changes import Change
from opserve.store.from_graph import StoredGraphFields
from opserve.store.snapshot import Snapshot
from opserve_client.wire.message import JSON, ONNX, Body, Ref
from opserve_kernels.errors import quote

# curl sends a file with no type, or as a form, whatever it holds.
_UNDECLARED = ("", "application/octet-stream", "application/x-www-form-urlencoded")
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s{0,4096}\{")


def _name(exchange: Exchange) -> str:
    name: str = exchange.scope["path_params"]["name"]
    return name


def _declared_format(content_type: str) -> str | None:
    media_type = content_type.partition(";")[0].strip().lower()
    if media_type in _UNDECLARED:
        return None
    try:
        return ONNX if media_type == ONNX else formats.request_format(content_type)
    except ProblemError as problem:
        detail = problem.detail.replace("expected", f"expected {ONNX} or", 1)
        raise ProblemError(problem.code, detail) from None


async def put_op(service: Service, exchange: Exchange, caller: Caller) -> Reply:
    change, arena = Change(service.store, _name(exchange), caller.team, caller.arena), caller.arena
    sent, query = _declared_format(exchange.header(b"content-type")), Query.of(exchange)
    known = StoredGraphFields.model_fields
    if unknown := [name for name, _ in query.pairs if name not in known]:
        raise invalid(f"unknown parameter {quote(unknown[0])}; expected one of {', '.join(known)}")
    await change.check_can_put()
    arena.is_recycled = False  # recycled buffers would hold a second copy of the weights
    body = await read_body(exchange, arena)
    sent = sent or (JSON if _JSON_START.match(body.view) else ONNX)
    if sent == ONNX:
        options = Storing.parse(exchange.query())
        change.batch = options.batch
        async with Deadline(options.timeout):
            snapshot = await service.onnx_readers.put(change, body)
    else:
        message = await formats.decode(body.view, sent, arena, query.columns())
        if message.layout != "whole":
            raise invalid("body: expected the whole layout for a graph, got a table of rows")
        given = [*given_fields(message.fields), *query.pairs]
        fields = await run_work(arena, lambda: StoredGraphFields.parse(given), is_long=True)
        change.batch = fields.batch
        async with Deadline(fields.timeout):
            tensors = query.bind(message.tensors)
            snapshot = await service.graph_writer.put(change, tensors, fields, caller)
    exchange.op = change.name
    return await run_work(arena, lambda: _description(snapshot, change.name), is_long=True)


def _description(snapshot: Snapshot, name: str) -> Reply:
    text = describe_in(snapshot, name).model_dump_json().encode()
    if snapshot.number_of(name) > 1:
        return Reply(Body(len(text), [text]), JSON)
    return Reply(Body(len(text), [text]), JSON, 201, {"location": f"/ops/{name}"})


async def delete_op(service: Service, exchange: Exchange, caller: Caller) -> Reply:
    change = Change(service.store, _name(exchange), caller.team, caller.arena)
    async with Deadline(Waiting.parse(exchange.query()).timeout):
        await change.delete()
    exchange.op = change.name
    return NO_CONTENT


async def fetch_weights(service: Service, exchange: Exchange, caller: Caller) -> Reply:
    fields, arena = WeightsFields.parse(exchange.query()), caller.arena
    wanted = formats.reply_format(exchange.header(b"accept"), JSON)
    snapshot = await service.store.pin(arena, [_name(exchange)])
    op = snapshot.find(_name(exchange))
    exchange.op, arena.is_recycled = op.name, False
    names = op.weights if fields.names is None else fields.names
    if missing := [name for name in names if name not in op.weights]:
        raise ProblemError("not_found", f"it has no weight {quote(missing[0])}")
    refs = {name: Ref(name, op.name) for name in names}
    call = copy_call(snapshot, refs, Computing.parse([("timeout", fields.timeout)]))
    replier = formats.Replier(wanted, "whole", fields.encoding == "list", arena)
    result = await service.compute(call, exchange, caller, replier.check)
    return await replier.encode(result.outputs, {"version": snapshot.number_of(op.name)}, exchange)


def routes(service: Service) -> list[Route]:
    return [
        route(service, "PUT", "/ops/{name}", put_op),
        route(service, "DELETE", "/ops/{name}", delete_op),
        route(service, "GET", "/ops/{name}/weights", fetch_weights),
    ]
