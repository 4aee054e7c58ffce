"""Choose dtypes for inputs that came as plain JSON lists."""

from collections.abc import Mapping

from opserve_client.wire.message import BareList
from opserve_kernels.dtypes import FLOATS
from opserve_kernels.graph.model import GRAD_SUFFIX, Graph
from opserve_kernels.ops.list_kinds import ListKind, kind_of_whole
from opserve_kernels.ops.record import Op
from opserve_kernels.ops.registry import Registry


def kind_of(numbers: BareList) -> ListKind:
    values = numbers.values
    if not values or type(values[0]) is float:
        return "float"
    types = set(map(type, values))
    if types == {bool}:
        return "bool"
    if not types <= {bool, int}:
        return "float"
    low, high = min(values), max(values)
    return kind_of_whole(values, low, high) if low >= -(2**63) and high < 2**63 else "float"


def bare_dtypes(
    ops: Registry, graph: Graph, bare: Mapping[str, BareList], typed: Mapping[str, str]
) -> dict[str, str]:
    """A dtype for each plain list. In a single op, lists follow the `typed` inputs' dtypes."""
    kinds = {name: kind_of(numbers) for name, numbers in bare.items()}
    if graph.is_single_op:
        return ops[graph.nodes[0].op].list_dtypes(kinds, typed)
    readers: dict[str, list[tuple[Op, str]]] = {name: [] for name in bare}
    seen = {*graph.wanted, graph.backward, f"{graph.backward}{GRAD_SUFFIX}"}
    for node in graph.nodes:
        for port, value in node.inputs:
            if value in readers:
                readers[value].append((ops[node.op], port))
            else:
                seen.add(value)
    if "long" in kinds.values():
        kinds |= _agreed_kinds(ops, graph, kinds, typed)
    return {
        name: _dtype_in_graph(kind, readers[name], {name, name + GRAD_SUFFIX} & seen)
        for name, kind in kinds.items()
    }


def _agreed_kinds(
    ops: Registry, graph: Graph, kinds: Mapping[str, ListKind], typed: Mapping[str, str]
) -> dict[str, ListKind]:
    """As in a single op, the lists beside a long whole number are read as it is: as integers,
    unless the node has floats too."""
    agreed: dict[str, ListKind] = {}
    for node in graph.nodes:
        data = [value for port, value in node.inputs if ops[node.op].input(port).is_float]
        if any(kinds.get(value) == "long" for value in data) and not ops[node.op].mixes_dtypes:
            has_floats = any(kinds.get(v) == "float" or typed.get(v) in FLOATS for v in data)
            lists = (value for value in data if kinds.get(value, "bool") != "bool")
            agreed |= dict.fromkeys(lists, "float" if has_floats else "long")
    return agreed


def _dtype_in_graph(kind: ListKind, readers: list[tuple[Op, str]], other_uses: set[str]) -> str:
    for op, port in reversed(readers):
        if not op.input(port).is_float:  # a mask or indices
            return op.default_dtype(port, {}, kind)
    if kind == "bool" and all("bool" in op.input(port).dtypes for op, port in readers):
        return "bool"
    # Any other use of the list or its gradient would show the wider dtype.
    if readers and not other_uses and all(op.reads_lists_exactly for op, _ in readers):
        op, port = readers[0]
        return op.default_dtype(port, {}, kind)
    if kind in ("flags", "long"):
        asked = {
            op.default_dtype(port, {}, kind) for op, port in readers if not op.reads_lists_exactly
        }
        if asked == {"int64"}:
            return "int64"
    usual = (op.input(port).usual_dtype for op, port in readers)
    return next((dtype for dtype in usual if dtype != "float32"), "float32")
