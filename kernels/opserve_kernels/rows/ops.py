"""Which of an op's inputs may have rows."""

from opserve_kernels.ops.record import Op


def may_have_rows(op: Op, port: str) -> bool:
    """A weight has none, and nor has an input whose first size the model fixes."""
    first_axis = op.declared_shapes.get(port, ("",))[:1]
    return port not in op.weights and any(isinstance(size, str) for size in first_axis)
