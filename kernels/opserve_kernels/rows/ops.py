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

_MOST_GUESSES = 3
_reasons: WeakKeyDictionary[Op, str | None] = WeakKeyDictionary()


def may_have_rows(op: Op, port: str) -> bool:
    """A weight has none, and nor has an input whose first size the model fixes."""
    first_axis = op.stored.declared_shapes.get(port, ("",))[:1]
    return port not in op.stored.weights and any(isinstance(size, str) for size in first_axis)


def why_alone(ops: Registry, op: Op) -> str | None:
    """Why calls like the op's example cannot be batched, if they cannot. It lowers the op again."""
    if op not in _reasons:
        sample = sample_specs(op)
        _reasons[op] = None if sample is None else _find_reason(ops, op, sample)
    return _reasons[op]


def _find_reason(ops: Registry, op: Op, sample: dict[str, Spec]) -> str | None:
    stacked = [name for name, spec in sample.items() if spec.shape and may_have_rows(op, name)]
    if not stacked:
        return "no input has a first axis whose size may vary"
    # A graph does not say which of its arguments have rows, and one may be a table or a factor.
    doubtful = [name for name in stacked if name not in op.stored.declared_shapes][-_MOST_GUESSES:]
    guesses = filter(None, ([name for name in stacked if name != left] for left in doubtful))
    reason = _why_not(ops, op, sample, stacked)
    return reason if reason and all(_why_not(ops, op, sample, each) for each in guesses) else None


def _why_not(ops: Registry, op: Op, sample: dict[str, Spec], stacked: list[str]) -> str | None:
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
