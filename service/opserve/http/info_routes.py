"""The routes that describe the service and its health."""

import asyncio

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse, RedirectResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel

from opserve.catalog import OpInfo, StoredOpInfo, describe_in
from opserve.http.endpoint import Service
from opserve.http.exchange import Exchange
from opserve.http.pages import Pages
from opserve.http.recorder import Recorder
from opserve.pool.handle import State
from opserve_client.wire.message import JSON


class OpList(BaseModel):
    ops: list[StoredOpInfo | OpInfo]


class Health(BaseModel):
    status: str


class WorkerInfo(BaseModel):
    id: str
    pid: int | None
    device: str
    backend: str | None
    hardware: str | None
    state: State
    restarts: int
    jobs: int
    workspaces: int
    workspace_bytes: int
    max_workspace_bytes: int | None


class WorkerList(BaseModel):
    workers: list[WorkerInfo]


def router(service: Service, recorder: Recorder) -> APIRouter:
    routes = APIRouter(tags=["service"])
    lists = Pages(service, lambda now: {"ops": [describe_in(now, n).model_dump() for n in now.ops]})

    @routes.get("/", include_in_schema=False)
    async def home() -> RedirectResponse:
        return RedirectResponse("docs")

    @routes.get("/ops", response_model=OpList)
    async def list_ops(request: Request) -> Response:
        """Every op's inputs, attributes, outputs and dtypes."""
        return await lists.answer(request)

    @routes.get("/ops/{name}", response_model=StoredOpInfo | OpInfo)
    async def describe_op(name: str, request: Request) -> Response:
        """One op's inputs, attributes, outputs and dtypes, and any version and weights."""
        snapshot = await service.visible_ops(Exchange.of(request.scope))
        text = await asyncio.to_thread(lambda: describe_in(snapshot, name).model_dump_json())
        return Response(text, media_type=JSON)

    @routes.api_route("/healthz", methods=["HEAD"], include_in_schema=False)
    @routes.get("/healthz")
    async def check_alive() -> Health:
        """200 while the process lives."""
        return Health(status="ok")

    @routes.api_route("/readyz", methods=["HEAD"], include_in_schema=False)
    @routes.get("/readyz")
    async def check_ready() -> Health:
        """200 while a worker can take work, and 503 otherwise."""
        service.check_ready()
        return Health(status="ready")

    @routes.get("/workers")
    async def list_workers() -> WorkerList:
        """Each worker's device, back end, state and load."""
        return WorkerList(
            workers=[
                WorkerInfo(
                    id=worker.id,
                    pid=worker.pid,
                    device=worker.device,
                    backend=worker.hello and worker.hello.backend,
                    hardware=worker.hello and worker.hello.description,
                    state=worker.state,
                    restarts=worker.restarts,
                    jobs=worker.jobs,
                    workspaces=worker.usage.workspaces,
                    workspace_bytes=worker.usage.workspace_bytes,
                    max_workspace_bytes=worker.hello and worker.hello.max_workspace_bytes,
                )
                for worker in service.pool.workers
            ]
        )

    @routes.get("/metrics", response_class=PlainTextResponse)
    async def read_metrics(request: Request) -> PlainTextResponse:
        """Metrics in Prometheus's text format."""
        text = recorder.metrics_text(Exchange.of(request.scope).team)
        return PlainTextResponse(text, media_type=CONTENT_TYPE_LATEST)

    return routes
