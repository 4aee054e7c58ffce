"""Find the inputs of a call that seem to have rows.

That is only a guess from their sizes. The worker batches a call once the compiler has proved it.
"""

from collections.abc import Mapping

from opserve.calls.call import Call
from opserve.protocol.jobs import MAX_BATCH_ROWS, Rows, pack_structure, unpack_structure
from opserve_client.wire.message import Ref
from opserve_kernels.dtypes import Spec
from opserve_kernels.rows.ops import may_have_rows

# Calls must agree in the inputs that have no rows, and the worker compares those byte for byte.
_MOST_SHARED_BYTES = 1 << 16


def rows_of(call: Call, structure: bytes, results: Mapping[str, Spec]) -> Rows | None:
    """How a call's rows can be batched, or None if it must run alone."""
    if not _is_plain_call_of_batched_op(call):
        return None
    graph, specs, uses = unpack_structure(structure)
    node = graph.nodes[0]
    op = call.snapshot.ops[node.op]
    rowless = {value for port, value in node.inputs if not may_have_rows(op, port)}
    given = [name for name, tensor in call.tensors.items() if not isinstance(tensor, Ref)]
    first_axes = {spec.shape[:1] for spec in results.values()}
    if len(first_axes) != 1 or not (first_axis := first_axes.pop()):
        return None
    stacked = tuple(n for n in given if n not in rowless and specs[n].shape[:1] == first_axis)
    shared_bytes = sum(specs[name].nbytes for name in given if name not in stacked)
    rows = first_axis[0]
    if not (stacked and 0 < rows <= MAX_BATCH_ROWS // 2) or shared_bytes > _MOST_SHARED_BYTES:
        return None
    for name in stacked:
        specs[name] = Spec(specs[name].dtype, (1, *specs[name].shape[1:]))
    return pack_structure(graph, specs, uses), stacked, rows


def _is_plain_call_of_batched_op(call: Call) -> bool:
    graph = call.graph
    if len(graph.nodes) != 1 or graph.backward or graph.profile or call.options.workspace:
        return False
    record = call.snapshot.records.get(graph.nodes[0].op)
    return record is not None and record.batch
