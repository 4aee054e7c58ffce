"""Text as the input of POST /ops/{name}, and POST /ops/{name}/tokenize."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from starlette.routing import Route

from opserve.caller import Caller
from opserve.calls.deadlines import Deadline
from opserve.calls.texts import TextOp, text_op
from opserve.http import formats
from opserve.http.bodies import read_body
from opserve.http.endpoint import Service, route
from opserve.http.exchange import Exchange, Reply
from opserve.http.query import Query, given_fields, refuse_loose_inputs
from opserve.offload import run_work
from opserve.problems import invalid, too_large
from opserve.schema.envelopes import TextFields, TokenizeFields
from opserve.text.tokens import Tokens
from opserve_client.wire.message import Array, Message, label
from opserve_kernels.dtypes import Spec
from opserve_kernels.errors import quote

_INPUTS = ("text", "text_pair", "messages")


class TextRequest(NamedTuple):
    op: TextOp
    message: Message
    inputs: Mapping[str, Any]  # as they were sent, by the model's names for them
    given: list[tuple[str, Any]]  # the fields


async def decode(op: TextOp, body: memoryview, sent: str, query: Query, caller: Caller) -> Message:
    """A call to a text model, which has `texts` unless its inputs are tensors."""
    sources = {name: query.bindings.get(name, name) for name in _INPUTS}
    has_bound_text = not query.bindings.keys().isdisjoint(_INPUTS)
    unbound = [*sources.values()] if has_bound_text else query.unbound_inputs(op.version.op)
    message = await formats.decode(
        body, sent, caller.lease, query.columns(unbound), {*sources.values()}
    )
    refuse_loose_inputs(message.fields, _INPUTS)
    return message


def has_text(message: Message, query: Query) -> bool:
    is_sent = any(value is not None for value in message.texts.values())
    return is_sent or not query.bindings.keys().isdisjoint(_INPUTS)


def request_of(op: TextOp, message: Message, query: Query) -> TextRequest:
    sources = {name: query.bindings.get(name, name) for name in _INPUTS}
    others = query.bindings.keys() - _INPUTS if query.bindings else message.tensors
    if other := next(iter(others), None):
        raise invalid(
            f"{label(other)}: expected no tensor beside text. To use only some columns, bind them "
            "as ?inputs.text=column; to give tensors too, send the inputs that /tokenize makes"
        )
    for name, source in query.bindings.items():
        if source not in message.texts:
            raise invalid(
                f"{name}: expected the name of a column that was sent, got {quote(source)}"
            )
    inputs = {n: sent for n, s in sources.items() if (sent := message.texts.get(s)) is not None}
    return TextRequest(op, message, inputs, [*given_fields(message.fields), *query.pairs])


def _strings(name: str, given: object) -> list[str]:
    rows = [given] if isinstance(given, str) else given
    if not isinstance(rows, list):
        raise invalid(f"{name}: expected a string or a list of them, got {_kind(rows)}")
    if not {str}.issuperset(map(type, rows)):
        place = next(place for place, row in enumerate(rows) if not isinstance(row, str))
        raise invalid(f"{name}[{place}]: expected a string, got {_kind(rows[place])}")
    return rows


def _kind(value: object) -> str:
    kinds = {list: "a list", dict: "an object", bool: "a bool", type(None): "a null"}
    return kinds.get(type(value), "a number")


def _texts_and_pairs(inputs: Mapping[str, Any]) -> tuple[list[str], list[str] | None]:
    if "text" not in inputs:
        raise invalid("text: this input is required, and was not given")
    texts = _strings("text", inputs["text"])
    return texts, _strings("text_pair", inputs["text_pair"]) if "text_pair" in inputs else None


def _replier(
    request: TextRequest, encoding: str | None, wanted: str, caller: Caller
) -> formats.Replier:
    return formats.Replier(wanted, request.message.layout, encoding != "base64", caller.lease)


async def answer(
    service: Service, exchange: Exchange, caller: Caller, request: TextRequest, wanted: str
) -> Reply:
    op, fields = request.op, TextFields.parse(request.given)
    output = op.version.op.outputs[0]
    if "messages" in request.inputs:
        raise invalid("messages: only /tokenize takes them; send the inputs that it makes")
    if set(fields.outputs or [output]) != {output}:
        others = "for another, send the inputs that /tokenize makes"
        raise invalid(
            f"outputs: expected only {output} with text, got {quote(fields.outputs)}; {others}"
        )
    if fields.attrs:
        raise invalid(f"attrs: expected none with text, got {quote(list(fields.attrs))}")
    texts, pairs = _texts_and_pairs(request.inputs)
    replier = _replier(request, fields.encoding, wanted, caller)
    exchange.end_stage("decode")
    async with Deadline(fields.timeout):
        values, _, truncated, outcome = await service.texts.run(
            op,
            texts,
            caller,
            pairs,
            truncate=fields.truncate,
            prompt_name=fields.prompt_name,
            device=fields.device,
            check_shape=lambda shape: replier.check({output: Spec("float32", shape)}),
        )
    exchange.record_work(outcome)
    where = {"device": outcome.device, "backend": outcome.backend}
    facts = {"attrs": {}, **where, "op": op.label, "truncated": truncated}
    return await replier.encode({output: values}, facts, exchange)


async def tokenize(service: Service, exchange: Exchange, caller: Caller) -> Reply:
    name, query, lease = exchange.scope["path_params"]["name"], Query.of(exchange), caller.lease
    sent = formats.request_format(exchange.header(b"content-type"))
    wanted = formats.reply_format(exchange.header(b"accept"), sent)
    body = await read_body(exchange, lease)
    op = text_op(await service.store.pin(lease, [name], caller.team), name)
    exchange.op, exchange.stored = op.name, op.label
    request = request_of(op, await decode(op, body.view, sent, query, caller), query)
    fields = TokenizeFields.parse(request.given)
    async with Deadline(fields.timeout):
        tokens = await _tokens_of(service, request, fields, caller)
    further = {"token_type_ids": tokens.type_ids, "loss_mask": tokens.loss_mask}
    columns: dict[str, Array | int] = {"input_ids": tokens.ids, "attention_mask": 1}
    columns |= {name: values for name, values in further.items() if values is not None}
    spec, most = (
        Spec("int64", (len(tokens.lengths), tokens.longest)),
        service.settings.max_result_bytes,
    )
    if (nbytes := len(columns) * spec.nbytes) > most:
        raise too_large("results", most, "bytes held at once", "max-result-bytes", nbytes)
    replier = _replier(request, fields.encoding, wanted, caller)
    replier.check(dict.fromkeys(columns, spec))

    def pad() -> dict[str, Array]:
        fills = {"input_ids": op.model.pad_id}
        padded = {n: tokens.padded(values, fills.get(n, 0), lease) for n, values in columns.items()}
        if tokens.prompt_length:
            padded["prompt_lengths"] = np.full(len(tokens.lengths), tokens.prompt_length)
        return padded

    outputs = await run_work(lease, pad, is_long=spec.size > formats.LONG_LIST)
    return await replier.encode(outputs, {"op": op.label, "truncated": tokens.truncated}, exchange)


async def _tokens_of(
    service: Service, request: TextRequest, fields: TokenizeFields, caller: Caller
) -> Tokens:
    op, inputs = request.op, request.inputs
    if "messages" not in inputs:
        if fields.add_generation_prompt:
            raise invalid("add_generation_prompt: expected messages with it, got none")
        texts, pairs = _texts_and_pairs(inputs)
        return await service.texts.tokenize(
            op, texts, caller, pairs, truncate=fields.truncate, prompt_name=fields.prompt_name
        )
    if len(inputs) > 1 or fields.prompt_name is not None:
        raise invalid("messages: expected no text, text_pair or prompt_name with them")
    given = inputs["messages"]
    is_several = isinstance(given, list) and given and isinstance(given[0], list)
    return await service.texts.tokenize_chats(
        op,
        given if is_several else [given],
        caller,
        add_generation_prompt=fields.add_generation_prompt,
        wants_loss_mask=True,
        truncate=fields.truncate,
    )


def routes(service: Service) -> list[Route]:
    return [route(service, "POST", "/ops/{name}/tokenize", tokenize)]
