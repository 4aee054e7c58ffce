"""A folder's model as an op."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from opserve_kernels.dtypes import FLOATS, INDICES, MASKS, Shape, Spec
from opserve_kernels.errors import OpError, quote
from opserve_kernels.ir.builder import AnyBuilder, Builder
from opserve_kernels.ir.spare_rows import without_spare_rows
from opserve_kernels.ir.tensor import Tensor
from opserve_kernels.models.architecture import Architecture
from opserve_kernels.models.folder import Folder, Kind, read_folder
from opserve_kernels.models.generation_config import GenerationConfig
from opserve_kernels.models.net import FLOAT, Net
from opserve_kernels.models.pooling import Pooler
from opserve_kernels.models.tokens import Tokens, check_offsets, tokens_of
from opserve_kernels.ops import bounds
from opserve_kernels.ops.attrs import ModelAttrs
from opserve_kernels.ops.interior import Interior, Outline, Part, Slot
from opserve_kernels.ops.interior import Kind as LayerKind
from opserve_kernels.ops.record import Input, Op, Reference, Stored

HIDDEN = "last_hidden_state"
_MOST_NAMED = 5  # of the tensors that are left over
_DESCRIPTION = """\
A text model: {article} {kind} of depth {layers}.

A call gives `text`, a list of strings, or else tokens, as a graph must. `input_ids` is
[rows, length], perhaps with an `attention_mask`. Or the rows lie end to end with no padding, and
row r has the tokens from `offsets[r]` to just before `offsets[r + 1]`. Each of its {weights}
weights is an optional input, which takes the stored one's place."""


class TextAttrs(ModelAttrs):
    is_test: bool = Field(True, description="Inference. False applies the model's dropout.")

    @property
    def drops(self) -> bool:
        return not self.is_test

    @property
    def lacks_seed(self) -> bool:
        return self.drops and super().lacks_seed


@dataclass(frozen=True, eq=False)
class TextModel:
    op: Op
    config: Architecture
    kind: Kind
    root: str  # the subfolder that has config.json and the tokenizer
    prefix: str  # of the names of the body's weights
    size: int  # of an embedding, or the number of labels
    max_length: int  # in tokens, special ones included
    prompts: Mapping[str, str]
    default_prompt_name: str | None
    lowercases: bool
    pools_prompt: bool  # if not, the op takes `prompt_lengths`
    generation: GenerationConfig

    @property
    def labels(self) -> tuple[str, ...]:
        return self.config.labels if self.kind == "classifier" else ()

    @property
    def problem_type(self) -> str | None:
        return self.config.problem_type

    @property
    def takes_types(self) -> bool:
        """Whether `token_type_ids` can change its answer."""
        return self.config.token_types > 1

    @property
    def pad_id(self) -> int:
        padding = self.config.pad_token_id or 0
        return padding if padding < self.vocab_size else 0

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size


def _embedding(folder: Folder, net: Net, tokens: Tokens, hidden: Tensor) -> Tensor:
    x = Pooler(net.builder, tokens, hidden).pooled(*folder.pooling.pooling_mode)
    for path, module in folder.modules:
        x = module.apply(net.at(path), x)
    size = min(x.shape[1], folder.options.truncate_dim or x.shape[1])
    return net.builder.slice(x, (range(x.shape[0]), range(size))) if size < x.shape[1] else x


def _body(config: Architecture, body: Net, given: Mapping[str, Tensor]) -> tuple[Tokens, Tensor]:
    builder, ids = body.builder, given["input_ids"]
    tokens = tokens_of(builder, given, config.longest)
    hidden = config.body(body, tokens)
    if "offsets" in given:
        hidden = without_spare_rows(builder, hidden, tokens.sequences.query_starts)
        check_offsets(builder, tokens, hidden)
    builder.check_indices("input_ids", ids, range(config.vocab_size), hidden, what="token ids")
    if tokens.types and config.token_types:
        types = given["token_type_ids"]
        builder.check_indices("token_type_ids", types, range(config.token_types), hidden)
    if prompts := given.get("prompt_lengths"):
        allowed = range(config.longest + 1)
        builder.check_indices("prompt_lengths", prompts, allowed, hidden, what="lengths")
    return tokens, hidden


def _outputs(
    folder: Folder, net: Net, body: Net, tokens: Tokens, hidden: Tensor, shape: Shape
) -> dict[str, Tensor]:
    """`shape` is that of the call's `input_ids`."""
    builder, config, by_row, by_token = net.builder, folder.config, {}, {}
    if folder.kind == "embedder":
        by_row = {"embedding": _embedding(folder, net, tokens, hidden)}
    elif folder.kind == "classifier":
        by_row = {"logits": config.classify(net, body, tokens, hidden)}
    else:
        by_token = config.predict(net, body, tokens, hidden)
    by_token[HIDDEN] = builder.with_gradients(hidden, [hidden], lambda upstream: [upstream])
    return by_row | {n: builder.reshape(x, shape + x.shape[1:]) for n, x in by_token.items()}


def _outline(
    layers: Sequence[tuple[LayerKind, list[str]]], in_body: int, outputs: Sequence[str]
) -> Outline:
    """The layers as a chain, which is all that it takes to tell that they are parameters."""
    parts, values = [], [f" {number}" for number in range(len(layers) + 1)]
    for (kind, names), before, after in zip(layers, values, values[1:], strict=False):
        reads = [*names, before] if kind == "embedding" else [before, *names]
        parts.append(Part(kind, reads, [after]))
    return Outline(
        parts, {n: values[in_body if n == HIDDEN else -1] for n in outputs}, has_float16=False
    )


def _refuse_left_over(config: Architecture, prefix: str, names: Sequence[str]) -> None:
    left = [name for name in names if not re.fullmatch(config.unused, name.removeprefix(prefix))]
    if left:
        more = f" and {len(left) - _MOST_NAMED} more" if len(left) > _MOST_NAMED else ""
        listed = ", ".join(map(quote, left[:_MOST_NAMED])) + more
        raise OpError(f"expected every tensor to belong to a layer, but none reads {listed}")


def _inputs(folder: Folder) -> dict[str, Input]:
    indices = Input(INDICES, optional=True)
    return {
        "input_ids": Input(INDICES, optional=False),
        "attention_mask": Input((*INDICES, *MASKS), optional=True),
        "token_type_ids": indices,
        "offsets": indices,
        **({} if folder.pooling.include_prompt else {"prompt_lengths": indices}),
    }


def read_model(name: str, path: Path, tensors: Mapping[str, Spec]) -> TextModel:
    """`tensors` are those of all its `weight_files`. Whoever runs the op gives it every weight."""
    folder = read_folder(path)
    config = folder.config
    prefix = config.prefix if any(name.startswith(config.prefix) for name in tensors) else ""

    # One trial shows which tensors the layers read, and that their shapes are right.
    trial: AnyBuilder = Builder()
    net = Net(trial, {name: trial.tensor(*spec) for name, spec in tensors.items()})
    tokens, hidden = _body(config, net.at(prefix), {"input_ids": trial.tensor("int64", (1, 1))})
    in_body = len(net.layers)
    results = _outputs(folder, net, net.at(prefix), tokens, hidden, (1, 1))
    trial.steps.clear()  # they refer back to the builder
    weights = {name: tensors[name] for _, names in net.layers for name in names}
    _refuse_left_over(config, prefix, [name for name in tensors if name not in weights])

    def lowering(builder: AnyBuilder, attrs: TextAttrs, /, **given: Tensor) -> dict[str, Tensor]:
        net = Net(builder, given, is_test=attrs.is_test)
        body = net.at(prefix)
        return _outputs(folder, net, body, *_body(config, body, given), given["input_ids"].shape)

    outputs, by_token = tuple(results), ("rows", "length")
    shapes: dict[str, tuple[int | str, ...]] = {
        **dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), by_token),
        **{port: (*by_token, *x.shape[2:]) for port, x in results.items()},
    }
    if folder.kind != "language model":
        shapes[outputs[0]] = ("rows", results[outputs[0]].shape[1])
    outline = functools.partial(_outline, net.layers, in_body, outputs)
    slots = {port: Slot(spec, port, port, hint="parameter") for port, spec in weights.items()}
    bound = functools.partial(bounds.of_model, len(net.layers))
    op = Op(
        name=name,
        inputs=_inputs(folder)
        | {n: Input(FLOATS, True, spec.dtype) for n, spec in weights.items()},
        outputs=outputs,
        attrs=TextAttrs,
        lowering=lowering,
        mixes_dtypes=True,
        reference=Reference(
            description=_DESCRIPTION.format(
                article="an" if folder.kind == "embedder" else "a",
                kind=folder.kind,
                layers=config.num_hidden_layers,
                weights=len(weights),
            ),
            bound=bound,
            gradient_bound=bound,
        ),
        stored=Stored(
            weights=weights,
            node_count=len(net.layers),
            declared_shapes=shapes,
            output_dtypes=dict.fromkeys(outputs, FLOAT),
            interior=Interior(slots, (), outline),
            default_outputs=outputs[:1],
        ),
    )
    return TextModel(
        op=op,
        config=config,
        kind=folder.kind,
        root=folder.root,
        prefix=prefix,
        size=config.vocab_size if folder.kind == "language model" else results[outputs[0]].shape[1],
        max_length=folder.max_length,
        prompts={name: text or "" for name, text in folder.options.prompts.items()},
        default_prompt_name=folder.options.default_prompt_name,
        lowercases=folder.lowercases,
        pools_prompt=folder.pooling.include_prompt,
        generation=GenerationConfig.in_folder(path, folder.root)
        if folder.kind == "language model"
        else GenerationConfig(),
    )
