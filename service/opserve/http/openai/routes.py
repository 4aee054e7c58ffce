"""The routes, and the list of models."""

from typing import NamedTuple

from starlette.routing import Route

from opserve.caller import Caller
from opserve.calls.texts import TextOp, text_ops
from opserve.http.endpoint import Handler, Service, route
from opserve.http.exchange import Exchange, Reply
from opserve.http.openai import completions, encoding, fields
from opserve.http.openai.requests import find_model


class Posted(NamedTuple):
    handler: Handler
    form: type[fields.ModelFields]
    summary: str
    example: dict[str, object]


_RERANK = Posted(
    encoding.rerank,
    fields.RerankFields,
    "Order documents by how well they answer a query, as Cohere does.",
    {"query": "What purrs?", "documents": ["A dog barks.", "A cat purrs."]},
)
POSTS = {
    "/v1/embeddings": Posted(
        encoding.embed,
        fields.EmbeddingFields,
        "Turn texts into unit vectors, as OpenAI does.",
        {"input": ["a cat", "a dog"]},
    ),
    "/v1/chat/completions": Posted(
        completions.complete_chat,
        fields.ChatFields,
        "Answer a conversation, as OpenAI does.",
        {"messages": [{"role": "user", "content": "What is a tensor?"}], "max_tokens": 32},
    ),
    "/v1/completions": Posted(
        completions.complete_text,
        fields.CompletionFields,
        "Continue a text, as OpenAI does.",
        {"prompt": "A tensor is", "max_tokens": 16},
    ),
    "/v1/rerank": _RERANK,
    "/v2/rerank": _RERANK,
    "/v1/classify": Posted(
        encoding.classify,
        fields.ClassifyFields,
        "Label texts, as vLLM does.",
        {"input": ["A fine film."]},
    ),
}


def _described(op: TextOp, spelling: str) -> dict[str, object]:
    return {
        "id": spelling,
        "object": "model",
        "created": op.version.created,
        "owned_by": "opserve",
        "root": op.label,
        "kind": op.model.kind,
        "max_model_len": op.model.max_length,
    }


async def list_models(service: Service, exchange: Exchange, caller: Caller) -> Reply:
    models = text_ops(await service.store.latest(caller.team))
    return Reply.of_json({"object": "list", "data": [_described(op, op.name) for op in models]})


async def describe_model(service: Service, exchange: Exchange, caller: Caller) -> Reply:
    spelling = exchange.scope["path_params"]["id"]
    return Reply.of_json(_described(await find_model(service, caller, spelling), spelling))


def routes(service: Service) -> list[Route]:
    return [
        *(route(service, "POST", path, posted.handler) for path, posted in POSTS.items()),
        route(service, "GET", "/v1/models", list_models),
        route(service, "GET", "/v1/models/{id:path}", describe_model),
    ]
