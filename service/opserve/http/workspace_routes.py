"""The routes under /workspaces."""

from collections.abc import Collection
from typing import Any

from starlette.routing import Route

from opserve.caller import Caller
from opserve.calls.call import copy_call, names_in, store_call
from opserve.calls.deadlines import Deadline
from opserve.http import formats
from opserve.http.bodies import read_body
from opserve.http.endpoint import Service, route
from opserve.http.exchange import NO_CONTENT, Exchange, Reply
from opserve.http.query import Query, given_fields
from opserve.memory import Lease
from opserve.offload import run_work
from opserve.problems import ProblemError, invalid
from opserve.protocol.jobs import Delete
from opserve.schema.envelopes import (
    Computing,
    CreateFields,
    DeleteFields,
    FetchFields,
    Versioned,
    Waiting,
)
from opserve.workspaces.listing import describe_all
from opserve.workspaces.opened import OpenWorkspace
from opserve_client.wire.message import JSON, Ref
from opserve_kernels.errors import quote

_LONG_DESCRIPTION = 512  # tensors
_DESCRIPTION_BYTES = 128  # for a tensor, beyond its name


def _id(exchange: Exchange) -> str:
    workspace_id: str = exchange.scope["path_params"]["id"]
    return workspace_id


def _options(exchange: Exchange, fields: Versioned) -> Computing:
    given: dict[str, Any] = {"timeout": fields.timeout, "if_version": fields.if_version}
    return Computing.model_construct(workspace=_id(exchange), **given)


def _reserve_for_description(names: Collection[str], lease: Lease) -> None:
    """Reserve memory for a workspace's description, which is held until the client reads it."""
    lease.reserve(sum(map(len, names)) + _DESCRIPTION_BYTES * len(names))


async def _description(space: OpenWorkspace) -> Reply:
    lease, is_long = space.caller.lease, len(space.tensors) > _LONG_DESCRIPTION
    return await run_work(lease, lambda: Reply.of_json(space.description()), is_long=is_long)


async def read_fields(exchange: Exchange, caller: Caller) -> list[tuple[str, Any]]:
    """Read the fields of a request whose body is optional and holds no tensors."""
    sent = formats.request_format(exchange.header(b"content-type"))
    body = (await read_body(exchange, caller.lease)).view
    given = []
    if len(body):
        message = await formats.decode(body, sent, caller.lease)
        if message.tensors:
            raise invalid("inputs: expected none here; post them to /workspaces/{id}/tensors")
        given = given_fields(message.fields)
    return [*given, *exchange.query()]


async def create_workspace(service: Service, exchange: Exchange, caller: Caller) -> Reply:
    fields = CreateFields.parse(await read_fields(exchange, caller))
    async with Deadline(fields.timeout):
        space = await service.workspaces.create(fields.device, fields.ttl, caller)
    reply = Reply.of_json(space.description(), 201)
    return reply._replace(headers={"location": f"/workspaces/{space.id}"})


async def list_workspaces(service: Service, exchange: Exchange, caller: Caller) -> Reply:
    async with Deadline(Waiting.parse(exchange.query()).timeout):
        listed = await describe_all(
            service.pool, service.workspaces.homes, service.teams, caller.team
        )
    caller.lease.reserve(2 * _DESCRIPTION_BYTES * len(listed))
    return Reply.of_json({"workspaces": listed})


async def describe_workspace(service: Service, exchange: Exchange, caller: Caller) -> Reply:
    fields = Versioned.parse(exchange.query())
    opened = service.workspaces.open(_id(exchange), caller, fields.if_version, is_change=False)
    async with Deadline(fields.timeout), opened as space:
        await space.refresh()
    _reserve_for_description(space.tensors, caller.lease)
    return await _description(space)


async def delete_workspace(service: Service, exchange: Exchange, caller: Caller) -> Reply:
    fields = DeleteFields.parse(exchange.query())
    async with Deadline(fields.timeout):
        await service.workspaces.delete(
            _id(exchange), caller, fields.if_version, unless_checkpoint=fields.unless_checkpoint
        )
    await service.holds.release_if_gone([_id(exchange)])
    return NO_CONTENT


async def checkpoint_workspace(service: Service, exchange: Exchange, caller: Caller) -> Reply:
    fields = Versioned.parse(await read_fields(exchange, caller))
    async with Deadline(fields.timeout):
        space = await service.workspaces.checkpoint(_id(exchange), caller, fields.if_version)
    _reserve_for_description(space.tensors, caller.lease)
    return await _description(space)


async def restore_workspace(service: Service, exchange: Exchange, caller: Caller) -> Reply:
    fields = Versioned.parse(await read_fields(exchange, caller))
    async with Deadline(fields.timeout):
        space = await service.workspaces.restore(_id(exchange), caller, fields.if_version)
    _reserve_for_description(space.tensors, caller.lease)
    return await _description(space)


async def store_tensors(service: Service, exchange: Exchange, caller: Caller) -> Reply:
    sent, query = formats.request_format(exchange.header(b"content-type")), Query.of(exchange)
    body = (await read_body(exchange, caller.lease)).view
    message = await formats.decode(body, sent, caller.lease, query.columns())
    fields = Versioned.parse([*given_fields(message.fields), *query.pairs])
    named = names_in(message.tensors)
    snapshot = await service.store.pin(caller.lease, named, caller.team)
    call = store_call(snapshot, query.bind(message.tensors), _options(exchange, fields))
    await service.holds.add(call.snapshot, call.options, named, caller)
    exchange.end_stage("decode")
    opened = service.workspaces.open(_id(exchange), caller, fields.if_version, is_change=True)
    async with Deadline(fields.timeout), opened as space:
        # Reserved before anything is stored, since a 429 says that nothing was done.
        result = await service.dispatcher.run_in(
            space,
            call,
            caller,
            lambda _: _reserve_for_description([*space.tensors, *call.keep], caller.lease),
        )
    exchange.record_work(result.outcome)
    return await _description(space)


async def fetch_tensors(service: Service, exchange: Exchange, caller: Caller) -> Reply:
    fields = FetchFields.parse(exchange.query())
    wanted = formats.reply_format(exchange.header(b"accept"), JSON)
    replier = formats.Replier(wanted, "whole", fields.encoding == "list", caller.lease)
    opened = service.workspaces.open(_id(exchange), caller, fields.if_version, is_change=False)
    # One lock covers both the listing and the reading, so that they see the same tensors.
    async with Deadline(fields.timeout), opened as space:
        await space.refresh()
        names = list(space.tensors) if fields.names is None else fields.names
        if missing := [name for name in names if name not in space.tensors]:
            raise ProblemError("not_found", f"the workspace has no tensor {quote(missing[0])}")
        refs = {name: Ref(name) for name in names}
        call = copy_call(service.store.builtin, refs, _options(exchange, fields))
        result = await service.dispatcher.run_in(space, call, caller, replier.check)
    exchange.record_work(result.outcome)
    return await replier.encode(result.outputs, {"version": space.version}, exchange)


class _NamedTensor(Versioned):
    name: str


async def delete_tensor(service: Service, exchange: Exchange, caller: Caller) -> Reply:
    """The name may come in the query, since browsers and proxies resolve `..` in a path."""
    in_path = [pair for pair in exchange.scope["path_params"].items() if pair[0] == "name"]
    fields = _NamedTensor.parse([*in_path, *exchange.query()])
    opened = service.workspaces.open(_id(exchange), caller, fields.if_version, is_change=True)
    async with Deadline(fields.timeout), opened as space:
        await space.ask(Delete(space.visit, fields.name))
    return NO_CONTENT


async def refuse_resolved_dots(_service: Service, _exchange: Exchange, _caller: Caller) -> Reply:
    """Refuse the path that a browser makes of `/tensors/..`.

    Redirecting it would delete the whole workspace.
    """
    raise invalid(
        "path: expected no slash after the id; to delete the tensor named '..', use "
        "/workspaces/{id}/tensors?name=.."
    )


def routes(service: Service) -> list[Route]:
    return [
        route(service, "POST", "/workspaces", create_workspace),
        route(service, "GET", "/workspaces", list_workspaces),
        route(service, "POST", "/workspaces/{id}/checkpoint", checkpoint_workspace),
        route(service, "POST", "/workspaces/{id}/restore", restore_workspace),
        route(service, "GET", "/workspaces/{id}", describe_workspace),
        route(service, "DELETE", "/workspaces/{id}", delete_workspace),
        route(service, "POST", "/workspaces/{id}/tensors", store_tensors),
        route(service, "GET", "/workspaces/{id}/tensors", fetch_tensors),
        route(service, "DELETE", "/workspaces/{id}/tensors/{name:path}", delete_tensor),
        route(service, "DELETE", "/workspaces/{id}/tensors", delete_tensor),
        route(service, "DELETE", "/workspaces/{id}/", refuse_resolved_dots),
        route(service, "GET", "/workspaces/{id}/", describe_workspace),
    ]
