"""The Open Inference Protocol under /v2, where each op is a model."""

import functools
from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter, Request
from starlette.routing import Route

from opserve.caller import Caller
from opserve.calls.call import op_call
from opserve.http import formats
from opserve.http.bodies import read_body
from opserve.http.endpoint import Service, route
from opserve.http.exchange import Exchange, Reply
from opserve.http.v2 import codec
from opserve.http.v2.compression import allowed_coding
from opserve.http.v2.models import V2Model
from opserve.memory import Lease
from opserve.offload import run_work
from opserve.problems import invalid
from opserve.schema.envelopes import OpFields
from opserve.store.snapshot import plain_name
from opserve.version import VERSION
from opserve_client.wire.message import JSON
from opserve_kernels.dtypes import Spec
from opserve_kernels.errors import quote
from opserve_kernels.ops.record import Op

HEADER_LENGTH = "inference-header-content-length"
MODEL_PATHS = ("/v2/models/{model}", "/v2/models/{model}/versions/{version}")
_LONG_BINARY = 1 << 22  # bytes, which may have to be copied to align them
_LONG_TO_COMPRESS = 1 << 14


async def _read_request(exchange: Exchange, lease: Lease, op: Op) -> codec.Inference:
    declared = exchange.header(HEADER_LENGTH.encode()) or "0"
    if not (declared.isascii() and declared.isdigit() and len(declared) < 19):
        raise invalid(f"{HEADER_LENGTH}: expected a number of bytes, got {quote(declared)}")
    body = (await read_body(exchange, lease, aligned_at=int(declared))).view
    header_length = int(declared) or len(body)
    if header_length > len(body):
        raise invalid(f"{HEADER_LENGTH}: expected at most {len(body)}, got {header_length}")
    attr_names = [*op.attrs.model_fields, *op.attrs.legacy_names]
    if misplaced := [name for name, _ in exchange.query() if name in attr_names]:
        raise invalid(f"{misplaced[0]}: expected attributes in the request's own parameters")
    decode = functools.partial(codec.decode, body, header_length, lease, attr_names)
    is_long = header_length > formats.LONG_BODY or len(body) > _LONG_BINARY
    return await run_work(lease, decode, is_long=is_long)


async def infer(service: Service, exchange: Exchange, caller: Caller) -> Reply:
    path_params, lease = exchange.scope["path_params"], caller.lease
    snapshot = await service.store.pin(lease, [path_params["model"]], caller.team)
    model = V2Model.at(snapshot, path_params)
    if key := snapshot.key_of(model.op.name):  # the path's version may be an earlier one
        service.store.use(lease, snapshot.needs([key]))
    exchange.op, exchange.stored = plain_name(model.op.name), snapshot.label(model.op.name)
    request = await _read_request(exchange, lease, model.op)
    fields = OpFields.parse(request.fields)
    call = op_call(snapshot, model.op, request.tensors, fields, request.attrs)
    coding = allowed_coding(exchange.header(b"accept-encoding"))

    def check_reply(specs: Mapping[str, Spec]) -> None:
        flat = [
            Spec(s.dtype, (s.size,)) for name, s in specs.items() if not request.is_binary(name)
        ]
        formats.reserve_for_lists(flat, lease)
        lease.reserve(sum(spec.nbytes for spec in specs.values()) if coding else 0)

    outputs = (await service.compute(call, exchange, caller, check_reply)).outputs
    attrs = call.attrs[0].as_used()
    listed = {name: a.reshape(-1) for name, a in outputs.items() if not request.is_binary(name)}
    encode = functools.partial(codec.encode, model.name, model.version, request, outputs, attrs)
    reply, json_length = await run_work(lease, encode, is_long=formats.has_long_lists(listed))
    headers = formats.server_timing(exchange)
    if json_length is not None:
        headers[HEADER_LENGTH] = str(json_length)
    if coding:
        compress = functools.partial(coding.compress, reply)
        if compressed := await run_work(lease, compress, is_long=reply.length > _LONG_TO_COMPRESS):
            reply, headers["content-encoding"] = compressed, coding.name
    return Reply(reply, JSON if json_length is None else "application/octet-stream", 200, headers)


def infer_routes(service: Service) -> list[Route]:
    return [route(service, "POST", f"{path}/infer", infer) for path in MODEL_PATHS]


def router(service: Service) -> APIRouter:
    routes = APIRouter(include_in_schema=False)

    @routes.get("/v2")
    async def describe_server() -> dict[str, Any]:
        return {"name": "opserve", "version": VERSION, "extensions": ["binary_tensor_data"]}

    @routes.get("/v2/health/live")
    async def check_alive() -> dict[str, bool]:
        return {"live": True}

    @routes.get("/v2/health/ready")
    async def check_ready() -> dict[str, bool]:
        service.check_ready()
        return {"ready": True}

    @routes.post("/v2/repository/index")
    async def list_models(request: Request) -> list[dict[str, str]]:
        now = await service.visible_ops(Exchange.of(request.scope))
        return [{"name": n, "version": str(now.number_of(n)), "state": "READY"} for n in now.ops]

    async def model_of(request: Request) -> V2Model:
        return V2Model.at(
            await service.visible_ops(Exchange.of(request.scope)), request.path_params
        )

    async def describe_model(request: Request) -> dict[str, Any]:
        return (await model_of(request)).metadata()

    async def check_model_ready(request: Request) -> dict[str, Any]:
        model = await model_of(request)
        service.check_ready()
        return {"name": model.name, "ready": True}

    async def read_config(request: Request) -> dict[str, Any]:
        return (await model_of(request)).config()

    for path in MODEL_PATHS:
        routes.add_api_route(path, describe_model)
        routes.add_api_route(f"{path}/ready", check_model_ready)
        routes.add_api_route(f"{path}/config", read_config)
    return routes
