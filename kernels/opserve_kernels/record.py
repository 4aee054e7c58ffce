"""The record of an op. Routes, graph nodes, gradients, SDK methods and docs all come from it."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, get_type_hints

from opserve_kernels.attrs import Attrs, RandomAttrs
from opserve_kernels.dtypes import FLOATS
from opserve_kernels.errors import OpError, quote, unknown_name
from opserve_kernels.steps import Builder, Tensor, check_indexable

Lowering = Callable[..., Tensor | tuple[Tensor, ...]]

# Paddle's legacy names, and the names each may stand for.
_LEGACY_NAMES = {
    "X": ("x", "label"),
    "x": ("label",),
    "Y": ("y",),
    "Mask": ("mask",),
    "Noise": ("noise",),
    "PriorDist": ("prior_dist",),
    "Out": ("out",),
    "Out@GRAD": ("out_grad",),
    "X@GRAD": ("x_grad", "label_grad"),
    "x_grad": ("label_grad",),
    "Y@GRAD": ("y_grad",),
}


class Input(NamedTuple):
    dtypes: tuple[str, ...]
    optional: bool

    @property
    def is_float(self) -> bool:
        return self.dtypes[0] in FLOATS


@dataclass(frozen=True, eq=False)
class Op:
    """An op's gradient is the op named `<name>_grad`. That op's inputs are matched by name to the
    forward inputs, the forward outputs and `<output>_grad`, and its outputs are `<input>_grad`."""

    name: str
    description: str
    inputs: Mapping[str, Input]
    outputs: tuple[str, ...]
    attrs: type[Attrs]
    example_inputs: Mapping[str, Any]  # with example_attrs, a call that succeeds
    example_attrs: Mapping[str, Any]
    mixes_dtypes: bool
    lowering: Lowering

    def input_names(self, spellings: Iterable[str]) -> dict[str, str]:
        """Each input that was given, in the op's order, mapped to the caller's name for it."""
        given: dict[str, str] = {}
        for spelling in spellings:
            name = self.input_name(spelling)
            if given.setdefault(name, spelling) != spelling:
                both = f"{quote(given[name])} and {quote(spelling)}"
                raise OpError(f"{name}: expected one tensor, got both {both}")
        for name, declared in self.inputs.items():
            if name not in given and not declared.optional:
                raise OpError(f"{name}: this input is required; got {', '.join(given) or 'none'}")
        return {name: given[name] for name in self.inputs if name in given}

    def input_name(self, spelling: str) -> str:
        return _resolve("input", spelling, self.inputs)

    def output_name(self, spelling: str) -> str:
        return _resolve("output", spelling, self.outputs)

    def parse_attrs(self, given: Iterable[tuple[str, object]]) -> Attrs:
        """Validate attributes, and draw the seed now so that running twice gives the same bits."""
        attrs = self.attrs.parse(given)
        if isinstance(attrs, RandomAttrs) and not self.name.endswith("_grad"):
            attrs.draw_seed()
        return attrs

    def default_dtype(self, name: str, typed: Mapping[str, str]) -> str:
        """The dtype of an input that came as a bare list, given the other inputs' dtypes."""
        if not self.inputs[name].is_float:
            return self.inputs[name].dtypes[0]
        floats = (d for other, d in typed.items() if d in FLOATS and self.inputs[other].is_float)
        return next(floats, "float32")

    def lower(
        self, builder: Builder[Any], attrs: Attrs, inputs: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        first_float = None
        for name, tensor in inputs.items():
            declared = self.inputs[name]
            if tensor.dtype not in declared.dtypes:
                expected = " or ".join(declared.dtypes)
                raise OpError(f"{name}: expected the dtype {expected}, got {tensor.dtype}")
            if declared.is_float and not self.mixes_dtypes:
                first_float = first_float or name
                if tensor.dtype != (shared := inputs[first_float].dtype):
                    raise OpError(
                        f"{name}: expected the dtype of {first_float}, {shared}, got {tensor.dtype}"
                    )
        results = self.lowering(builder, attrs, **inputs)
        tensors = (results,) if isinstance(results, Tensor) else results
        outputs = dict(zip(self.outputs, tensors, strict=True))
        for name, tensor in outputs.items():
            check_indexable(name, tensor.shape)
        return outputs


def _resolve(kind: str, spelling: str, names: Iterable[str]) -> str:
    for name in (spelling, *_LEGACY_NAMES.get(spelling, ())):
        if name in names:
            return name
    raise OpError(unknown_name(kind, spelling, names))


def op(
    *outputs: str,
    example: Mapping[str, Any],
    dtypes: Mapping[str, tuple[str, ...]] | None = None,
    mixes_dtypes: bool = False,
) -> Callable[[Lowering], Op]:
    """Make an op of `function(builder, attrs, **inputs)`, which checks shapes and records steps.

    Its signature gives the attributes' model and the inputs, which are floats unless `dtypes`
    says otherwise, and optional if they default to None. Its docstring is the op's reference.
    """

    def record(function: Lowering) -> Op:
        _, _, *parameters = inspect.signature(function).parameters.values()
        names = [parameter.name for parameter in parameters]
        return Op(
            name=function.__name__.removesuffix("_"),
            description=inspect.getdoc(function) or "",
            inputs={
                p.name: Input((dtypes or {}).get(p.name, FLOATS), optional=p.default is None)
                for p in parameters
            },
            outputs=outputs,
            attrs=get_type_hints(function)["attrs"],
            example_inputs={name: value for name, value in example.items() if name in names},
            example_attrs={name: value for name, value in example.items() if name not in names},
            mixes_dtypes=mixes_dtypes,
            lowering=function,
        )

    return record
