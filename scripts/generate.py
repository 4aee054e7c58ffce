"""Write the SDK's op methods and the op reference from the ops' records.

python scripts/generate.py
"""

import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Any

from opserve.catalog import AttrInfo, OpInfo, describe
from opserve.families import by_family
from opserve_kernels.dtypes import EVERY_DTYPE, FLOATS
from opserve_kernels.ops.registry import builtin_ops

ROOT = Path(__file__).resolve().parent.parent
METHODS = ROOT / "client/opserve_client/_methods.py"
REFERENCE = ROOT / "docs/ops.md"
MAIN_OPS = ("gelu", "dropout", "rrelu", "label_smooth", "mul")

_PYTHON_TYPES = {
    "boolean": "bool",
    "integer": "int",
    "number": "float",
    "array": "Sequence[int]",
    "null": "None",
}


def ordered_ops() -> list[OpInfo]:
    """Derived gradient ops all follow one rule, so they get no method and no section."""

    def place(name: str) -> tuple[int, str, str]:
        forward = name.removesuffix("_grad")
        return MAIN_OPS.index(forward) if forward in MAIN_OPS else len(MAIN_OPS), forward, name

    ops = builtin_ops()
    written_out = [name for name, op in ops.items() if op.derived_from is None]
    return [describe(ops[name], ops) for name in sorted(written_out, key=place)]


def python_type(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " | ".join(map(python_type, schema["anyOf"]))
    if "enum" in schema:
        return f"Literal[{', '.join(map(repr, schema['enum']))}]"
    return _PYTHON_TYPES[schema["type"]]


def result_name(op: OpInfo) -> str:
    return op.name.title().replace("_", "") + "Result"


def parameter(attr: AttrInfo) -> str:
    annotation = " | ".join(
        [*python_type(attr.json_schema).removesuffix(" | None").split(" | "), "Late"]
        + ["None"] * (attr.default is None and not attr.required)
    )
    return f"{attr.name}: {annotation}" + ("" if attr.required else f" = {attr.default!r}")


def method(op: OpInfo) -> str:
    parameters, is_optional = ["self"], False
    for tensor in op.inputs:
        is_optional |= tensor.optional
        parameters.append(f"{tensor.name}: In" + " | None = None" * is_optional)
    inputs = "{" + ", ".join(f"{tensor.name!r}: {tensor.name}" for tensor in op.inputs) + "}"
    if op.variadic:
        parameters = ["self", "x: Sequence[In]"]
        inputs = "numbered(x)"
    parameters += ["*", *map(parameter, op.attrs)] if op.attrs else []
    is_single = len(op.outputs) == 1
    returns = "One" if is_single else f"{result_name(op)}T"
    outputs = f"Outputs({tuple(op.outputs)}{'' if is_single else ', ' + result_name(op)})"
    attrs = ", ".join(f"{attr.name!r}: {attr.name}" for attr in op.attrs)
    formula = textwrap.fill(op.formula, 99, initial_indent=" " * 8, subsequent_indent=" " * 8)
    return f'''
    def {op.name}({", ".join(parameters)}) -> {returns}:
        """{op.summary}

{formula}
        """
        inputs = {inputs}
        attrs{"" if attrs else ": dict[str, Any]"} = {{{attrs}}}
        outputs = {outputs}
        return cast({returns}, self._apply({op.name!r}, inputs, attrs, outputs))
'''


def methods_source() -> str:
    ops = ordered_ops()
    several = [op for op in ops if len(op.outputs) > 1]
    variables = ["In", "Late", "One", *(f"{result_name(op)}T" for op in several)]

    def specialised(name: str, tensor: str, late: str, value: str, wrapper: str = "{}") -> str:
        results = [value, *(f"{result_name(op)}[{value}]" for op in several)]
        arguments = ", ".join([tensor, late, *map(wrapper.format, results)])
        return f"{name} = _Methods[{arguments}]"

    source = "\n".join(
        [
            '"""One typed method for each op. Written by scripts/generate.py from the ops."""',
            "from collections.abc import Callable, Coroutine, Mapping, Sequence",
            "from typing import Any, Generic, Literal, NamedTuple, Never, TypeVar, cast\n",
            "from opserve_client._types import Attr, TensorLike, numbered",
            "from opserve_client._values import Value",
            "from opserve_client.wire.message import Array\n",
            *(f"{name} = TypeVar({name!r})" for name in ["T", *variables]),
            "class Outputs(NamedTuple):",
            "    names: tuple[str, ...]",
            "    record: Callable[..., Any] | None = None",
            "    def gather(self, by_name: Mapping[str, Any]) -> Any:",
            "        values = [by_name[name] for name in self.names]",
            "        return self.record(*values) if self.record else values[0]",
            *(
                f"class {result_name(op)}(NamedTuple, Generic[T]):\n"
                + "\n".join(f"    {output}: T" for output in op.outputs)
                for op in several
            ),
            f"class _Methods(Generic[{', '.join(variables)}]):",
            "    def _apply(self, op: str, inputs: Mapping[str, Any], attrs: Mapping[str, Any],"
            " outputs: Outputs) -> Any:",
            "        raise NotImplementedError",
            *map(method, ops),
            specialised("SyncMethods", "TensorLike", "Never", "Array"),
            specialised("AsyncMethods", "TensorLike", "Never", "Array", "Coroutine[Any, Any, {}]"),
            specialised("GraphMethods", "Value | TensorLike", "Attr", "Value"),
        ]
    )
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(METHODS)]
    return subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout


def allowed_values(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return ", or ".join(filter(None, map(allowed_values, schema["anyOf"])))
    if "enum" in schema:
        return ", ".join(f"`{choice}`" for choice in schema["enum"])
    kind = {"array": "a list of integers", "null": ""}.get(schema["type"], schema["type"])
    signs = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
    bounds = [
        f"{sign} {f'2^{int(bound).bit_length() - 1}' if bound > 1e9 else f'{bound:g}'}"
        for key, sign in signs.items()
        if (bound := schema.get(key)) is not None
    ]
    return f"{kind} {', '.join(bounds)}".strip()


def _paragraph(text: str) -> str:
    """Markdown would take a line that began with a sign for a list."""
    glued = text.replace(" - ", "\0- ").replace(" + ", "\0+ ")
    return textwrap.fill(glued, 100, break_on_hyphens=False).replace("\0", " ") + "\n"


def _dtypes_note(dtypes: list[str]) -> str:
    if set(dtypes) == set(EVERY_DTYPE):
        return " (any dtype)"
    if not set(dtypes) >= set(FLOATS):
        return f" ({', '.join(dtypes)})"
    more = [dtype for dtype in dtypes if dtype not in FLOATS]
    return f" (also {', '.join(more)})" if more else ""


def section(op: OpInfo, previous: OpInfo | None) -> str:
    inputs = [
        f"`{tensor.name}`"
        + (" (optional)" if tensor.optional else "")
        + _dtypes_note(tensor.dtypes)
        for tensor in op.inputs
    ]
    inputs += ["`x2` and so on"] * op.variadic
    outputs = ", ".join(f"`{output}`" for output in op.outputs)
    lines = [f"## {op.name}\n", _paragraph(f"{op.summary} {op.formula}")]
    summary = f"Inputs: {', '.join(inputs)}. Outputs: {outputs}."
    summary += f" Gradient: `{op.gradient}`." if op.gradient else ""
    if op.attrs and previous and previous.gradient == op.name:
        summary += f" Attributes: as `{previous.name}`."
    lines.append(_paragraph(summary).rstrip())
    if op.attrs and not (previous and previous.gradient == op.name):
        lines += ["", "| attribute | values | default | meaning |", "|---|---|---|---|"]
        for attr in op.attrs:
            spelt = "none" if attr.default is None else f"`{str(attr.default).lower()}`"
            default = "required" if attr.required else spelt
            values = allowed_values(attr.json_schema)
            lines.append(f"| `{attr.name}` | {values} | {default} | {attr.description} |")
    return "\n".join(lines) + "\n"


def reference_text() -> str:
    ops = ordered_ops()
    introduction = """\
<!-- Written by scripts/generate.py from the ops' own files. -->
# Ops

Names and meanings are PaddlePaddle's, unless an entry says otherwise. An input takes `float16`,
`bfloat16`, `float32` and `float64`, unless other dtypes are given beside it. An op's data inputs
share one dtype, which its outputs have too; masks, indices, comparisons' results, `cast` and
`cast_grad` are exempt. Empty tensors work everywhere, and 0-d tensors wherever no axis is needed.
[Numerics](numerics.md) has the error bounds, the random stream, Paddle's legacy names and the
differences from Paddle.

A `_grad` op accepts all its forward op's attributes, so a reply's `attrs` can be passed straight
on. Those with an entry here have inputs of their own. The others are derived from the forward op:
they take its inputs and `<output>_grad`, and give `<input>_grad` for each float input that was
given. They have no SDK method, so use `call("layer_norm_grad", ...)` or a graph's `gradients`.
"""
    index = "| family | ops |\n|---|---|\n"
    for family, names in by_family(op.name for op in ops if not op.name.endswith("_grad")).items():
        index += f"| {family} | {' · '.join(f'[{name}](#{name})' for name in names)} |\n"
    return "\n".join([introduction, index, *map(section, ops, [None, *ops])])


if __name__ == "__main__":
    METHODS.write_text(methods_source())
    REFERENCE.write_text(reference_text())
