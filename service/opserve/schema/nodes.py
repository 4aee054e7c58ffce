"""Check a graph's nodes, as they came in JSON."""

import marshal
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from opserve.schema.envelopes import NodeFields, check_label, check_name
from opserve_kernels.errors import OpError, quote
from opserve_kernels.graph.model import Node, node_label
from opserve_kernels.ops.attrs import Attrs, RandomAttrs
from opserve_kernels.ops.registry import Registry


class _Form(NamedTuple):
    """A node without the names of its values, so that similar nodes can share one."""

    op: str
    inputs: list[tuple[str, str]]  # the op's name for each, and the caller's
    outputs: list[tuple[str, str]]
    attrs: Attrs
    structure: Hashable
    random: RandomAttrs | None  # the attributes, if each such node needs a new seed


def parse_nodes(ops: Registry, given: Sequence[Any]) -> tuple[tuple[Node, ...], list[Attrs]]:
    """Validate a graph's nodes.

    A long graph has few distinct forms of node, so each form is validated once. Its nodes share one
    `Attrs`, which the worker then also receives and validates only once.
    """
    forms: dict[Hashable, _Form] = {}
    nodes, attrs = [], []
    for index, node in enumerate(given):
        key = _form_key(node)
        if key is None or (form := forms.get(key)) is None:
            form = forms[key] = _parse_form(ops, index, node)
        reads, writes = node["inputs"], node["outputs"]
        inputs = tuple([(port, reads[spelling]) for port, spelling in form.inputs])
        outputs = tuple([(port, writes[spelling]) for port, spelling in form.outputs])
        nodes.append(Node(form.op, inputs, outputs, form.structure, node.get("label")))
        attrs.append(form.random.with_drawn_seed() if form.random else form.attrs)
    return tuple(nodes), attrs


def _form_key(node: Any) -> Hashable:
    """A cache key for a node's form, or None for a malformed node, which validation will report."""
    try:
        inputs, outputs = node["inputs"], node["outputs"]
        for name in (*inputs.values(), *outputs.values()):
            check_name(name)
        if (label := node.get("label")) is not None:
            check_label(label)
        # Unlike ==, marshal tells 1 from true and 0.0 from -0.0.
        attrs = marshal.dumps(node.get("attrs"), 2)
        key = (*node, None, *inputs, None, *outputs, attrs, node["op"])
        return key if type(node["op"]) is str else None
    except (AttributeError, KeyError, TypeError, ValueError):
        return None


def _parse_form(ops: Registry, index: int, node: object) -> _Form:
    label = node_label(index, None, None)
    try:
        if not isinstance(node, dict):
            raise OpError(f"expected an object with op, inputs and outputs, got {quote(node)}")
        fields = NodeFields.parse(node.items())
        label = node_label(index, None, fields.label)
        op = ops.find(fields.op)
        label = node_label(index, op.name, fields.label)
        attrs = op.parse_attrs((fields.attrs or {}).items())
        inputs = op.input_names(fields.inputs)
        outputs = {op.output_name(spelling): spelling for spelling in fields.outputs}
        if len(outputs) < len(fields.outputs):
            raise OpError(f"outputs: expected each once, got {quote(list(fields.outputs))}")
    except OpError as error:
        raise OpError(f"{label}: {error}") from None
    random = attrs if isinstance(attrs, RandomAttrs) and attrs.has_drawn_seed else None
    return _Form(op.name, [*inputs.items()], [*outputs.items()], attrs, attrs.structure(), random)
