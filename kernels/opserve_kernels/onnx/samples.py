"""Lower a model at sample sizes, to find a file's faults early."""

from collections.abc import Iterator

from opserve_kernels.dtypes import Spec
from opserve_kernels.errors import OpError, quote
from opserve_kernels.ir.builder import AnyBuilder, Builder
from opserve_kernels.ir.tensor import check_indexable
from opserve_kernels.onnx.lowering import Lowering
from opserve_kernels.onnx.model import FileError, Model

_SIZES = (2, 1, 32)  # each stands in turn for every free size


def _samples(model: Model) -> Iterator[dict[str, Spec]]:
    """Sample shapes for the inputs. There are none if an input's rank is not declared."""
    if all(name in model.shapes for name in model.inputs):
        for free in _SIZES if _free_inputs(model) else _SIZES[:1]:
            yield {
                name: Spec(
                    model.dtypes[name],
                    tuple(free if isinstance(size, str) else size for size in model.shapes[name]),
                )
                for name in model.inputs
            }


def _free_inputs(model: Model) -> set[str]:
    return {name for name in model.inputs if any(isinstance(s, str) for s in model.shapes[name])}


def _failure(model: Model, inputs: dict[str, Spec]) -> OpError | None:
    """The error from lowering, if any. It is a FileError unless it depends on the free sizes."""
    builder: AnyBuilder = Builder()
    lowering = Lowering(model, builder, is_test=False)
    try:
        for name, spec in inputs.items():
            check_indexable(quote(name), spec.shape)
        lowering.outputs({n: builder.tensor(*s) for n, s in (inputs | model.weights).items()})
    except OpError as error:
        affected = _free_inputs(model)
        for node in model.nodes:
            if not affected.isdisjoint(node.reads):
                affected.update(name for each in (node, *node.spelling) for name in each.outputs)
        is_affected = not affected.isdisjoint(lowering.node.reads if lowering.node else inputs)
        return error if is_affected else FileError(str(error))
    return None


def try_out(model: Model) -> None:
    """Raise OpError if the model is sure to fail, whatever its free sizes are."""
    failures = []
    for inputs in _samples(model):
        if not isinstance(failure := _failure(model, inputs), FileError):
            return
        failures.append(failure)
    if failures:
        raise OpError(str(failures[0]))
