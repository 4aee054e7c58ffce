"""The routes under /owners, which are for an admin."""

from starlette.routing import Route

from opserve.caller import Caller
from opserve.calls.deadlines import Deadline
from opserve.http.endpoint import Service, route
from opserve.http.exchange import Exchange, Reply
from opserve.http.workspace_routes import read_fields
from opserve.schema.envelopes import ReassignFields, Waiting


async def list_owners(service: Service, exchange: Exchange, caller: Caller) -> Reply:
    async with Deadline(Waiting.parse(exchange.query()).timeout):
        return Reply.of_json({"owners": await service.owners.describe(caller.team)})


async def reassign(service: Service, exchange: Exchange, caller: Caller) -> Reply:
    fields = ReassignFields.parse(await read_fields(exchange, caller))
    async with Deadline(fields.timeout):
        return Reply.of_json(await service.owners.reassign(fields.old, fields.new, caller.team))


def routes(service: Service) -> list[Route]:
    return [
        route(service, "GET", "/owners", list_owners),
        route(service, "POST", "/owners/reassign", reassign),
    ]
