"""Descriptions of the ops, for GET /ops, OpenAPI, the command line and the reference."""

import functools
from typing import Any

from pydantic import BaseModel

from opserve.store.snapshot import Snapshot, plain_name
from opserve_kernels.graph.samples import example_inputs
from opserve_kernels.ir.formats import Precision
from opserve_kernels.ops.attrs import Attrs
from opserve_kernels.ops.record import Op
from opserve_kernels.ops.registry import Registry
from opserve_kernels.rows.ops import why_alone

TEXT_EXAMPLE = {"inputs": {"text": ["a cat", "a dog"]}, "attrs": {}}


class InputInfo(BaseModel):
    name: str
    dtypes: list[str]
    optional: bool


class AttrInfo(BaseModel):
    name: str
    description: str
    required: bool
    default: Any
    json_schema: dict[str, Any]


class OpInfo(BaseModel):
    name: str
    summary: str
    formula: str
    inputs: list[InputInfo]
    variadic: bool  # after x0 and x1 it takes x2, x3 and so on
    attrs: list[AttrInfo]
    outputs: list[str]
    dtypes: list[str]
    gradient: str | None
    example: dict[str, Any]


class WeightInfo(BaseModel):
    dtype: str
    shape: list[int]


class TextInfo(BaseModel):
    kind: str  # embedder, classifier or language model
    max_length: int  # in tokens
    size: int  # of an embedding, of the labels, or of a language model's vocabulary
    labels: list[str]
    problem_type: str | None  # as in a classifier's config
    prompts: dict[str, str]
    default_prompt_name: str | None
    truncate: bool  # whether it cuts a long text by default


class StoredOpInfo(OpInfo):
    version: int
    versions: list[int]  # those of its name that are kept, from the oldest
    uses: list[str]  # the stored ops that its nodes name, such as m@3
    fingerprint: str
    batch: bool  # whether queued calls like the example run together
    runs_alone: str | None  # why they do not
    share: bool
    precision: Precision  # of its products by its stored matrices
    weights: dict[str, WeightInfo]
    text: TextInfo | None = None  # if it takes text


@functools.cache
def _attrs_of(model: type[Attrs]) -> list[AttrInfo]:
    schemas = model.model_json_schema()["properties"]
    attrs = [
        AttrInfo(
            name=name,
            description=field.description or "",
            required=field.is_required(),
            default=None if field.is_required() else field.default,
            json_schema={key: value for key, value in schemas[name].items() if key != "title"},
        )
        for name, field in model.model_fields.items()
        if name != "fix_seed"
    ]
    return sorted(attrs, key=lambda attr: attr.name in ("seed", "offset"))


def describe(op: Op, ops: Registry) -> OpInfo:
    summary, _, formula = op.reference.description.partition("\n\n")
    inputs = [
        InputInfo(name=name, dtypes=list(declared.dtypes), optional=declared.optional)
        for name, declared in op.inputs.items()
    ]
    data = [i for i in inputs if op.inputs[i.name].is_float] or inputs
    gradient = ops.get(f"{op.name}_grad")
    is_stored = ops.is_model((op.derived_from or op).name)
    example = example_inputs(op) if is_stored else op.example_inputs
    return OpInfo(
        name=plain_name(op.name),
        summary=plain_name(summary) if is_stored else summary,
        formula=" ".join(formula.split()),
        inputs=inputs,
        variadic=op.is_variadic,
        attrs=_attrs_of(op.attrs),
        outputs=list(op.outputs),
        dtypes=data[0].dtypes if data else [],
        gradient=plain_name(gradient.name)
        if gradient and gradient is ops.gradient_of(op.name)
        else None,
        example={"inputs": dict(example), "attrs": dict(op.example_attrs)},
    )


def describe_in(snapshot: Snapshot, spelling: str) -> OpInfo:
    op = snapshot.find(spelling)
    info = describe(op, snapshot.ops)
    if (key := snapshot.key_of(op.name)) is None:
        return info
    entry, version = snapshot.records[key], snapshot.versions[key]
    weights = {
        n: WeightInfo(dtype=s.dtype, shape=list(s.shape)) for n, s in op.stored.weights.items()
    }
    if op.derived_from:
        alone: str | None = "gradients are not batched"
    elif not entry.batch:
        alone = "it was stored with batch=false"
    else:  # texts are packed, which needs no proof
        alone = None if version.text else why_alone(snapshot.ops, op)
    text = None
    if version.text and not op.derived_from:
        facts = {n: getattr(version.text, n) for n in TextInfo.model_fields if n != "truncate"}
        text, info.example = TextInfo(**facts, truncate=entry.truncate), TEXT_EXAMPLE
    return StoredOpInfo(
        **dict(info),
        version=entry.version,
        versions=snapshot.history(entry.name),
        uses=snapshot.uses(key),
        fingerprint=entry.fingerprint_of(version),
        share=entry.share,
        precision=version.precision,
        batch=alone is None,
        runs_alone=alone,
        weights=weights,
        text=text,
    )
