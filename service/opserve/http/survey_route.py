"""POST /graph/weights."""

from opserve.caller import Caller
from opserve.calls.call import names_in
from opserve.calls.deadlines import Deadline
from opserve.calls.survey import SurveyFields, survey
from opserve.http import formats
from opserve.http.bodies import read_body
from opserve.http.endpoint import Service
from opserve.http.exchange import Exchange, Reply
from opserve.http.query import given_fields
from opserve.offload import run_work
from opserve.problems import invalid
from opserve_client.wire.message import JSON, Body


async def survey_weights(service: Service, exchange: Exchange, caller: Caller) -> Reply:
    sent, lease = formats.request_format(exchange.header(b"content-type")), caller.lease
    message = await formats.decode((await read_body(exchange, lease)).view, sent, lease)
    if message.tensors:
        raise invalid("inputs: expected none here; give each one's dtype and shape in tensors")
    given = [*given_fields(message.fields), *exchange.query()]
    fields = await run_work(lease, lambda: SurveyFields.parse(given), is_long=True)
    async with Deadline(fields.timeout):
        names = await run_work(lease, lambda: names_in({}, fields.nodes), is_long=True)
        snapshot = await service.store.pin(lease, names.union(fields.ops), caller.team)

        def encoded() -> bytes:
            return survey(snapshot, fields, service.settings.max_nodes).model_dump_json().encode()

        text = await run_work(lease, encoded, is_long=True)
    await service.holds.add(snapshot, fields, fields.ops, caller)
    lease.reserve(len(text))
    return Reply(Body(len(text), [text]), JSON)
