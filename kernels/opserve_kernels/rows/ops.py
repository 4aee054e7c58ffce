"""What can be said of a stored op's rows before it is called."""

from weakref import WeakKeyDictionary

from opserve_kernels.dtypes import Spec
from opserve_kernels.errors import OpError
from opserve_kernels.graph.lower import lower
from opserve_kernels.graph.model import Graph
from opserve_kernels.graph.samples import sample_specs
from opserve_kernels.ops.record import Op
from opserve_kernels.ops.registry import Registry
from opserve_kernels.rows.proof import RowsMixError, row_digest

_reasons: WeakKeyDictionary[Op, str | None] = WeakKeyDictionary()


def may_have_rows(op: Op, port: str) -> bool:
    """A weight has none, and nor has an input whose first size the model fixes."""
    first_axis = op.declared_shapes.get(port, ("",))[:1]
    return port not in op.weights and any(isinstance(size, str) for size in first_axis)


def why_alone(ops: Registry, op: Op) -> str | None:
    """Why calls like the op's example cannot be batched, if they cannot. It lowers the op twice."""
    if op not in _reasons:
        _reasons[op] = _find_reason(ops, op)
    return _reasons[op]


def _find_reason(ops: Registry, op: Op) -> str | None:
    if (sample := sample_specs(op)) is None:
        return None
    stacked = [name for name, spec in sample.items() if spec.shape and may_have_rows(op, name)]
    if not stacked:
        return "no input has a first axis whose size may vary"
    attrs, digests = [op.parse_attrs(())], set()
    graph = Graph.of_op(op.name, sample, None, attrs[0].structure())._replace(profile=True)
    for rows in (2, 3):
        specs = sample | {n: Spec(sample[n].dtype, (rows, *sample[n].shape[1:])) for n in stacked}
        try:
            digests.add(row_digest(lower(ops, graph, attrs, specs), attrs, stacked, rows))
        except OpError:
            return "its inputs' first axes cannot all grow together"
        except RowsMixError as error:
            return str(error)
    return None if len(digests) == 1 else "a row's answer depends on the number of rows"
