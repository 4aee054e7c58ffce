"""A graph as text, with a line for each node."""

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from opserve_client._methods import _Methods
from opserve_client._types import Attr, Stored, Weight
from opserve_client.wire.message import label, quote

if TYPE_CHECKING:
    from opserve_client._graph import Graph

_MOST_ARGUMENTS = 12  # a model that is being trained has hundreds
_WIDEST_COLUMN = 64


def listing(graph: "Graph", specs: Mapping[str, object]) -> str:
    """Node 3's output is %3, as errors count it, or %3.mask if it has several. Each of `specs`
    goes beside the value of that name."""
    names = {name: _constant(tensor) for name, tensor in graph._constants.items()}
    for index, node in enumerate(graph._nodes):
        for port, name in node["outputs"].items():
            names[name] = f"%{index}" + f".{label(port)}" * (len(node["outputs"]) > 1)

    def shown(name: str) -> str:
        if name in graph._gradients:
            return f"gradient({shown(name.removesuffix('@GRAD'))})"
        return names.get(name) or label(name)

    def typed(name: str) -> str:
        return f"{shown(name)}: {specs[name]}" if name in specs else shown(name)

    kinds = {"an input": "input", "a stored tensor": "stored"}
    lines = [f"{kinds[k]} {typed(name)}" for name, k in graph._kinds.items() if k in kinds]
    rows = []
    for index, node in enumerate(graph._nodes):
        made = ", ".join(map(typed, node["outputs"].values())) or f"%{index}"
        inputs = {port: shown(name) for port, name in node["inputs"].items()}
        rows.append((f"{made} = {label(node['op'])}({_arguments(node, inputs)})", node["label"]))
    width = min(_WIDEST_COLUMN, max((len(text) for text, _ in rows), default=0))
    lines += [f"{text:{width}}  # {line}" for text, line in rows]
    lines += [f"gradients of {shown(graph._backward)}"] if graph._backward else []
    lines += [f"keep {label(name)} = {shown(value)}" for name, value in graph._keep.items()]
    lines += [f"keep if {shown(graph._keep_if)}"] if graph._keep_if else []
    lines += [f"output {label(name)} = {shown(value)}" for name, value in graph._outputs.items()]
    return "\n".join(lines) or "an empty graph"


def _arguments(node: Mapping[str, Any], inputs: Mapping[str, str]) -> str:
    """A node's arguments as they would be written in a call, without default attributes."""
    method = vars(_Methods).get(node["op"])
    parameters = inspect.signature(method).parameters if inspect.isfunction(method) else {}
    is_in_order = list(inputs) == list(parameters)[1 : len(inputs) + 1] or node["op"] == "concat"
    arguments = [text if is_in_order else f"{label(port)}={text}" for port, text in inputs.items()]
    if len(arguments) > _MOST_ARGUMENTS:
        arguments[_MOST_ARGUMENTS - 1 :] = [f"and {len(arguments) - _MOST_ARGUMENTS + 1} more"]
    for name, value in node["attrs"].items():
        text = f"attr({value.name!r})" if isinstance(value, Attr) else quote(value)
        if name not in parameters or text != quote(parameters[name].default):
            arguments.append(f"{name}={text}")
    return ", ".join(arguments)


def _constant(tensor: Any) -> str:
    if isinstance(tensor, Weight):
        return f"ref({tensor.op!r}, {tensor.name!r})"
    if isinstance(tensor, Stored):
        return f"ref({tensor.name!r})"
    if hasattr(tensor, "dtype") and len(getattr(tensor, "shape", "")):
        return f"<{tensor.dtype} {list(tensor.shape)}>"
    return quote(tensor)
