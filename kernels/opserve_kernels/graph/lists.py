"""Choose the dtype of an input that comes as a plain list, from its values and its readers."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from opserve_kernels.dtypes import FLOATS, HostArray, Spec
from opserve_kernels.graph.model import GRAD_SUFFIX, Graph
from opserve_kernels.ops.record import Op
from opserve_kernels.ops.registry import Registry

# "flags" are 0s and at least one 1. "long" is whole numbers that float32 would round.
ListKind = Literal["bool", "flags", "int", "long", "float"]

_EXACT_IN_FLOAT32 = 2**24


def _kind_of_whole(values: Sequence[int] | HostArray, low: int, high: int) -> ListKind:
    """For integers that fit int64, given the least and the greatest of them."""
    if low >= 0 and high == 1:
        return "flags"
    if max(-low, high) <= _EXACT_IN_FLOAT32:
        return "int"
    exact = np.asarray(values, np.int64)
    with np.errstate(invalid="ignore"):  # 2⁶³ - 1 rounds up to what int64 cannot hold
        is_kept = exact.astype(np.float32).astype(np.int64) == exact
    return "int" if is_kept.all() and high < 2**63 - 1 else "long"


def kind_of(values: Sequence[Any]) -> ListKind:
    """For the numbers of a JSON list, in one flat sequence."""
    if not values or type(values[0]) is float:
        return "float"
    types = set(map(type, values))
    if types == {bool}:
        return "bool"
    if not types <= {bool, int}:
        return "float"
    low, high = min(values), max(values)
    return _kind_of_whole(values, low, high) if low >= -(2**63) and high < 2**63 else "float"


def kind_of_array(exact: HostArray) -> ListKind:
    """For a Python list, as NumPy reads it when it is given no dtype."""
    if exact.dtype.kind == "i":
        return _kind_of_whole(exact, int(exact.min(initial=0)), int(exact.max(initial=0)))
    return "bool" if exact.dtype.kind == "b" else "float"


def dtype_at(op: Op, port: str, typed: Mapping[str, str], kind: ListKind) -> str:
    """For one of an op's inputs, given the others' dtypes. A list that would be misread gets a
    dtype that the op refuses."""
    declared = op.input(port)
    takes_bool, takes_int = "bool" in declared.dtypes, "int64" in declared.dtypes
    if not declared.is_float:
        if kind == "bool" and takes_int and not declared.list_dtype:
            return "bool"  # as indices, a mask would pick rows 0 and 1
        return declared.usual_dtype
    if op.reads_lists_exactly:
        return {"bool": "bool", "float": "float64"}.get(kind, "int64")
    if kind == "bool" and takes_bool:
        return "bool"
    if kind == "flags" and takes_bool and not takes_int:
        return "int64"  # as floats, a tokenizer's mask would be added to attention's logits
    shared = (d for other, d in typed.items() if op.input(other).is_float and d in declared.dtypes)
    is_exact = kind == "long" and takes_int
    return declared.list_dtype or next(shared, "int64" if is_exact else declared.usual_dtype)


def dtypes_in_op(op: Op, kinds: Mapping[str, ListKind], typed: Mapping[str, str]) -> dict[str, str]:
    """For all of a call's plain lists. Those that hold data all get the same one."""
    data = {name: kind for name, kind in kinds.items() if op.input(name).is_float}
    if "long" in data.values() and not op.reads_lists_exactly:
        shared: ListKind = "float" if "float" in data.values() else "long"
        whole = (n for n in data if "int64" in op.input(n).dtypes and data[n] != "bool")
        kinds = {**kinds, **dict.fromkeys(whole, shared)}
    return {name: dtype_at(op, name, typed, kind) for name, kind in kinds.items()}


def dtypes_in_graph(
    ops: Registry, graph: Graph, lists: Mapping[str, Sequence[Any]], typed: Mapping[str, str]
) -> dict[str, str]:
    """For all of a graph's plain lists. In a single op, they follow the `typed` inputs' dtypes."""
    kinds = {name: kind_of(values) for name, values in lists.items()}
    if graph.is_single_op:
        return dtypes_in_op(ops[graph.nodes[0].op], kinds, typed)
    readers: dict[str, list[tuple[Op, str]]] = {name: [] for name in lists}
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
            return dtype_at(op, port, {}, kind)
    if kind == "bool" and all("bool" in op.input(port).dtypes for op, port in readers):
        return "bool"
    # Any other use of the list or its gradient would show the wider dtype.
    if readers and not other_uses and all(op.reads_lists_exactly for op, _ in readers):
        op, port = readers[0]
        return dtype_at(op, port, {}, kind)
    if kind in ("flags", "long"):
        asked = {dtype_at(op, port, {}, kind) for op, port in readers if not op.reads_lists_exactly}
        if asked == {"int64"}:
            return "int64"
    usual = (op.input(port).usual_dtype for op, port in readers)
    return next((dtype for dtype in usual if dtype != "float32"), "float32")


def usual_float(weights: Iterable[Spec]) -> str | None:
    """The dtype of a stored op's float lists. It is the weights', if they share an unusual one."""
    floats = {spec.dtype for spec in weights if spec.dtype in FLOATS}
    return floats.pop() if len(floats) == 1 and floats != {"float32"} else None
