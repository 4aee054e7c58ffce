"""The `<name>_grad` op of an op whose gradient is derived from its steps."""

from dataclasses import replace

from opserve_kernels.dtypes import FLOATS, INDICES
from opserve_kernels.ir.builder import AnyBuilder
from opserve_kernels.ir.gradients import derive
from opserve_kernels.ir.tensor import Tensor
from opserve_kernels.ops.attrs import Attrs
from opserve_kernels.ops.bounds import BoundRule
from opserve_kernels.ops.record import Input, Op, Reference
from opserve_kernels.ops.shapes import expect_shape


def _as_floats(declared: Input) -> Input:
    """Data that might be integers has a gradient only as floats."""
    is_any_number = declared.is_float and INDICES[0] in declared.dtypes
    return declared._replace(dtypes=FLOATS) if is_any_number else declared


def gradient_op(forward: Op, bound: BoundRule) -> Op:
    """The gradient flows back from the forward op's first output."""
    output = forward.outputs[0]

    def lowering(builder: AnyBuilder, attrs: Attrs, /, **given: Tensor) -> dict[str, Tensor]:
        upstream = given.pop(f"{output}_grad")
        inputs = {name: builder.detach(tensor) for name, tensor in given.items()}
        first = len(builder.steps)
        result = forward.lower(builder, attrs, inputs)[output]
        expect_shape(f"{output}_grad", upstream, result.shape)
        gradients = derive(builder, builder.steps[first:], [(result, upstream)], inputs)
        return {f"{name}_grad": gradient for name, gradient in gradients.items()}

    inputs = {name: _as_floats(declared) for name, declared in forward.inputs.items()}
    return replace(
        forward,
        name=f"{forward.name}_grad",
        inputs={**inputs, f"{output}_grad": Input(FLOATS, optional=False)},
        outputs=tuple(f"{name}_grad" for name, declared in inputs.items() if declared.is_float),
        lowering=lowering,
        derived_from=forward,
        reference=Reference(
            description=f"The gradients of {forward.name}.\n\n"
            f"There is one for each float input that is given. "
            f"`{output}_grad` has {output}'s shape.",
            bound=bound,
            example=forward.reference.example,
        ),
    )
