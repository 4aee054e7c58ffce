"""The fields of each request."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field

from opserve.calls.texts import TextOp
from opserve.problems import invalid
from opserve.schema.envelopes import Device, Name, Waiting
from opserve_kernels.errors import quote
from opserve_kernels.models.folder import Kind
from opserve_kernels.ops.attrs import NOT_BOOLEAN

MAX_INPUTS = 2048
MAX_TOP_LOGPROBS = 20
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024

_ROUTES = {
    "embedder": "/v1/embeddings",
    "classifier": "/v1/classify or /v1/rerank",
    "language model": "/v1/chat/completions or /v1/completions",
}
# These say how a provider should bill, cache or file a request, and never change its answer.
_BOOKKEEPING = frozenset(
    (
        "metadata",
        "parallel_tool_calls",
        "priority",
        "prompt_cache_key",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    )
)


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _texts(value: object) -> object:
    if isinstance(value, list) and value and isinstance(value[0], int | list):
        raise ValueError(
            "expected text, since token ids are often another tokenizer's; "
            "with LangChain, set check_embedding_ctx_length=False"
        )
    return _listed(value)


def _document(value: object) -> object:
    return value["text"] if isinstance(value, dict) and value.keys() == {"text"} else value


def _prompts(value: object) -> object:
    is_one = isinstance(value, list) and value and isinstance(value[0], int)
    if isinstance(value, list) and not is_one and len(value) > MAX_INPUTS:
        raise ValueError(f"expected at most {MAX_INPUTS} prompts")
    return [value] if is_one else _listed(value)


Whole = Annotated[int, Field(ge=0, lt=2**31), NOT_BOOLEAN]
Positive = Annotated[int, Field(ge=1, lt=2**31), NOT_BOOLEAN]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS), NOT_BOOLEAN]
Penalty = Annotated[float, Field(ge=-2, le=2), NOT_BOOLEAN]
_SOME = Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True)
Texts = Annotated[list[str], _SOME, BeforeValidator(_texts)]
TokenIds = Annotated[list[Annotated[int, Field(strict=True)]], Field(fail_fast=True)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]


class ModelFields(Waiting):
    serves: ClassVar[Kind]
    # Features that are not built, each with the values that ask for nothing.
    not_built: ClassVar[Mapping[str, tuple[object, ...]]] = {}

    model: Name = Field(description="A stored text model, with or without @ and a version.")
    device: Device = Field("auto", description="auto, cpu, cuda or cuda:N.")
    timeout: Annotated[float, Field(gt=0, le=600), NOT_BOOLEAN] = Field(
        600, description="Seconds to wait for the reply, or for a stream's first token."
    )

    @classmethod
    def why_unsuitable(cls, op: TextOp) -> str | None:
        if (kind := op.model.kind) == cls.serves:
            return None
        return f"{op.label} is no {cls.serves}; call this {kind} at {_ROUTES[kind]}"

    @classmethod
    def read(cls, given: Iterable[tuple[str, object]]) -> Self:
        return cls.parse(cls._meaningful(given))

    @classmethod
    def _meaningful(cls, given: Iterable[tuple[str, object]]) -> Iterator[tuple[str, object]]:
        for name, value in given:
            if value is None or name in _BOOKKEEPING:
                continue
            if name not in cls.not_built:
                yield name, value
            elif value not in cls.not_built[name]:
                raise invalid(f"{name}: this would change the answer, and is not built")


class EncodingFields(ModelFields):
    truncate: bool | None = Field(None, description="Cut long texts. Default: the model's.")


class EmbeddingFields(EncodingFields):
    serves = "embedder"

    input: Texts = Field(description="A text, or a list of them.")
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = Field(None, description="Keep only this many of the numbers.")
    prompt_name: str | None = Field(None, description="One of the model's prompts, such as query.")


class ClassifyFields(EncodingFields):
    serves = "classifier"

    input: Texts = Field(description="A text, or a list of them.")


class RerankFields(EncodingFields):
    serves = "classifier"
    not_built: ClassVar = {
        "max_chunks_per_doc": (1,),
        "max_tokens_per_doc": (),
        "rank_fields": (["text"],),
    }

    query: str
    documents: Annotated[list[Annotated[str, BeforeValidator(_document)]], _SOME]
    top_n: Positive | None = Field(None, description="Give only the best. Default: all.")
    return_documents: bool = False

    @classmethod
    def why_unsuitable(cls, op: TextOp) -> str | None:
        if op.model.kind == cls.serves and op.model.size != 1:
            return f"expected a reranker, with one score, got {op.model.size} labels"
        return super().why_unsuitable(op)


class GenerationFields(ModelFields):
    """A field that is None comes from the model's generation_config.json."""

    serves = "language model"
    not_built: ClassVar = {
        "audio": (),
        "best_of": (1,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "logit_bias": ({},),
        "min_p": (0,),
        "modalities": (["text"],),
        "prediction": (),
        "reasoning_effort": (),
        "response_format": ({"type": "text"},),
        "suffix": ("",),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "verbosity": (),
        "web_search_options": (),
    }
    legacy_names: ClassVar = {"max_completion_tokens": "max_tokens"}

    max_tokens: Whole | None = Field(None, description="Also called max_completion_tokens.")
    temperature: Annotated[float, Field(ge=0, le=100), NOT_BOOLEAN] | None = None
    top_p: Annotated[float, Field(ge=0, le=1), NOT_BOOLEAN] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31), NOT_BOOLEAN] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100), NOT_BOOLEAN] | None = None
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64), NOT_BOOLEAN] | None = Field(
        None, description="Default: a random one, which the reply gives."
    )
    n: Positive = Field(1, description="The choices for each prompt.")
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS), BeforeValidator(_listed)] | None = None
    ignore_eos: bool = Field(False, description="Go on past the model's end-of-text tokens.")
    stream: bool = False
    stream_options: dict[str, bool | None] = Field({}, description="include_usage.")
    return_token_ids: bool = False


class CompletionFields(GenerationFields):
    prompt: Annotated[list[str] | list[TokenIds], BeforeValidator(_prompts)] = Field(
        description="A text or this model's token ids, or a list of either."
    )
    logprobs: TopCount | None = Field(None, description="How many of the likeliest to give too.")
    echo: bool = Field(False, description="Begin with the prompt, and its log-probabilities.")


class ChatFields(GenerationFields):
    messages: list[dict[str, Any]] = Field(min_length=1, fail_fast=True)
    logprobs: bool = False
    top_logprobs: TopCount = 0

    def conversation(self) -> list[dict[str, str]]:
        return [_message(f"messages[{at}]", each) for at, each in enumerate(self.messages)]


def _message(subject: str, given: Mapping[str, Any]) -> dict[str, str]:
    """A reply's message that is sent back has empty fields, which are dropped."""
    others = [key for key, value in given.items() if value and key not in ("role", "content")]
    if unbuilt := [key for key in others if key != "name"]:
        raise invalid(f"{subject}: {quote(unbuilt[0])} would change the answer, and is not built")
    role, content = given.get("role"), given.get("content")
    if role not in (roles := ("system", "developer", "user", "assistant")):
        raise invalid(f"{subject}: expected a role of {', '.join(roles)}, got {quote(role)}")
    if isinstance(content, list):
        content = "\n".join(_text_of(subject, part) for part in content)
    if not isinstance(content, str):
        raise invalid(f"{subject}: expected text as its content, got {quote(content)}")
    if others and not isinstance(given["name"], str | int):
        raise invalid(f"{subject}: expected text as its name, got {quote(given['name'])}")
    named = {"name": str(given["name"])} if others else {}
    return {"role": "system" if role == "developer" else role, "content": content, **named}


def _text_of(subject: str, part: object) -> str:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
    kind = part.get("type") if isinstance(part, dict) else part
    raise invalid(f"{subject}: expected only text in its content, got {quote(kind)}")
