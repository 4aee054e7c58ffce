"""Read a request, and find the model that it names."""

from typing import TypeVar

from opserve.caller import Caller
from opserve.calls.texts import TextOp, text_op, text_ops
from opserve.http.bodies import read_body
from opserve.http.endpoint import Service
from opserve.http.exchange import Exchange
from opserve.http.formats import LONG_BODY
from opserve.http.openai.fields import ModelFields
from opserve.offload import run_work
from opserve.problems import ProblemError, invalid
from opserve.text.templates import MOST_MESSAGES
from opserve_client.wire.json_text import parse_object
from opserve_kernels.errors import quote, unknown_name

Fields = TypeVar("Fields", bound=ModelFields)

# Each list or object slows every garbage collection, and no request needs more than these.
_MOST_CONTAINERS = 16 * MOST_MESSAGES


async def find_model(service: Service, caller: Caller, spelling: str) -> TextOp:
    """Its files are kept until the request ends, even if it is replaced."""
    snapshot = await service.store.latest(caller.team)
    if spelling.partition("@")[0] not in snapshot.current:
        if names := [op.name for op in text_ops(snapshot)]:
            raise ProblemError("unknown_op", unknown_name("model", spelling, names))
        cause = "there are no text models yet; `opserve put` stores one"
        raise ProblemError("unknown_op", f"unknown model {quote(spelling)}: {cause}")
    return text_op(await service.store.pin(caller.lease, [spelling], caller.team), spelling)


async def read_request(
    service: Service, exchange: Exchange, caller: Caller, form: type[Fields]
) -> tuple[Fields, TextOp]:
    lease = caller.lease
    body = (await read_body(exchange, lease)).view
    # Some gateways add parameters of their own, such as api-version.
    in_query = [pair for pair in exchange.query() if pair[0] in ("timeout", "device")]

    def read() -> Fields:
        given = parse_object(body, lease, most_containers=_MOST_CONTAINERS)
        return form.read([*given.items(), *in_query])

    fields = await run_work(lease, read, is_long=len(body) > LONG_BODY)
    op = await find_model(service, caller, fields.model)
    exchange.op, exchange.stored = op.name, op.label
    if cause := form.why_unsuitable(op):
        raise invalid(f"model: {cause}")
    exchange.end_stage("decode")
    return fields, op
