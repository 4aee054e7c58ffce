"""The interior of a graph: its weights, those of the stored ops in it, and its outline."""

import functools
from collections.abc import Iterator, Mapping, Sequence

from opserve_kernels.dtypes import FLOATS, Spec
from opserve_kernels.graph.model import Graph, Node
from opserve_kernels.ops.attrs import Attrs
from opserve_kernels.ops.interior import Interior, Kind, Nested, Outline, Part, Slot, nested_name
from opserve_kernels.ops.record import Op
from opserve_kernels.ops.registry import Registry

_OPAQUE = "argmax equal floor isfinite less_equal less_than logical_and logical_not logical_or"
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("cast", "expand", "reshape", "select", "slice"), "view"),
    **dict.fromkeys(("transpose", "unsqueeze"), "view"),
    **dict.fromkeys(("matmul", "mul"), "product"),
    **dict.fromkeys(("layer_norm", "rms_norm"), "norm"),
    **dict.fromkeys(("rsqrt", "sqrt"), "root"),
    **dict.fromkeys(("cos", "sin"), "angle"),
    **dict.fromkeys(("multiply", "scale"), "multiply"),
    **dict.fromkeys(_OPAQUE.split(), "opaque"),
    "add": "add",
    "add_low_rank": "low rank",
    "concat": "join",
    "conv2d": "convolution",
    "divide": "divide",
    "embedding": "embedding",
    "full_like": "shape",
    "gather": "gather",
}


def running_in(op: Op, node: Node, attrs: Attrs) -> Iterator[tuple[str, str]]:
    """The statistics that a node updates: each one's name in its op, and in the graph."""
    if op.stored.interior.running and not op.derived_from and not getattr(attrs, "is_test", False):
        bound = dict(node.inputs)
        yield from ((p, bound.get(p, nested_name(node.op, p))) for p in op.stored.interior.running)


def graph_interior(
    ops: Registry,
    graph: Graph,
    attrs: Sequence[Attrs],
    weights: Mapping[str, Spec],
    outputs: Mapping[str, str],
) -> Interior:
    slots = {n: Slot(spec, n, n) for n, spec in weights.items() if spec.dtype in FLOATS}
    always_bound: dict[str, set[str]] = {}
    for node in graph.nodes:
        ports = {port for port, _ in node.inputs}
        always_bound[node.op] = always_bound.get(node.op, ports) & ports
    for node in {node.op: node for node in graph.nodes}.values():
        bound, owner = always_bound[node.op], node.op.partition("@")[0]
        for port, slot in ops[node.op].stored.interior.slots.items():
            if port not in bound and slot.follows not in bound:
                follows = slot.follows and nested_name(node.op, slot.follows)
                nested = slot._replace(owner=slot.owner or owner, follows=follows)
                slots.setdefault(nested_name(node.op, port), nested)
    running = {
        name: None
        for node, own in zip(graph.nodes, attrs, strict=True)
        for _, name in running_in(ops[node.op], node, own)
        if name in slots
    }
    return Interior(slots, list(running), functools.partial(outline_of, ops, graph, attrs, outputs))


def outline_of(
    ops: Registry, graph: Graph, attrs: Sequence[Attrs], outputs: Mapping[str, str]
) -> Outline:
    parts: list[Part | Nested] = []
    dtypes = [getattr(own, "dtype", None) for own in attrs]
    for node, dtype in zip(graph.nodes, dtypes, strict=True):
        op, inputs = ops[node.op], dict(node.inputs)
        if op.stored.interior.outline and op.reference.gradient_bound:
            parts.append(Nested(op, inputs, dict(node.outputs)))
            continue
        kind = _KINDS.get(op.name, "other") if dtype in (None, *FLOATS) else "opaque"
        reads = [inputs.get(port, "") for port in (inputs if op.is_variadic else op.inputs)]
        parts.append(
            Part(kind, reads[::-1] if kind == "embedding" else reads, [v for _, v in node.outputs])
        )
    return Outline(parts, outputs, "float16" in dtypes)
