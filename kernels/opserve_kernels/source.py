"""An op's kernels as source text."""

from collections.abc import Iterable

import numpy as np

from opserve_kernels.backends.cuda import render as cuda
from opserve_kernels.compiler.program import Program
from opserve_kernels.compiler.tasks import Pass
from opserve_kernels.dtypes import FLOATS, NUMPY_DTYPES, HostArray, spec_of
from opserve_kernels.errors import OpError
from opserve_kernels.graph.lower import lower
from opserve_kernels.graph.model import Graph
from opserve_kernels.ir.formula.kernel import Body, trace
from opserve_kernels.ir.steps import Attend, Check, Gather, Product, Scatter, TopK, WriteRows
from opserve_kernels.legends import Legends
from opserve_kernels.ops.attrs import Attrs
from opserve_kernels.ops.record import Op
from opserve_kernels.ops.registry import Registry

# The tasks that no formula describes.
OTHER_TASKS: dict[type, str] = {
    Product: "a matrix product",
    Attend: "attention",
    Gather: "a gather",
    Scatter: "a scatter",
    WriteRows: "a write of some rows",
    TopK: "a selection",
    Check: "a check of the indices",
}


def example_dtypes(op: Op) -> tuple[str, ...]:
    """The float dtypes that an op takes or, if it has no float input, returns."""
    taken = (declared.dtypes for declared in op.inputs.values() if declared.is_float)
    return tuple(dtype for dtype in next(taken, FLOATS) if dtype in FLOATS)


def example_inputs(op: Op, dtype: str) -> dict[str, HostArray]:
    return {
        name: np.array(
            value, NUMPY_DTYPES[dtype if op.input(name).is_float else op.input(name).dtypes[0]]
        )
        for name, value in op.example_inputs.items()
    }


def example_attrs(op: Op, dtype: str) -> dict[str, object]:
    """The example's attributes. An op with no float input gets the dtype as an attribute."""
    has_floats = any(declared.is_float for declared in op.inputs.values())
    makes = {"dtype": dtype} if "dtype" in op.attrs.model_fields and not has_floats else {}
    return {**op.example_attrs, **makes}


def parse_example_attrs(op: Op, dtype: str, given: Iterable[tuple[str, object]] = ()) -> Attrs:
    """Validate the example's attributes, with any that are given in their place."""
    given = list(given)
    replaced = {op.attrs.legacy_names.get(name, name) for name, _ in given}
    defaults = [(name, v) for name, v in example_attrs(op, dtype).items() if name not in replaced]
    try:
        return op.parse_attrs(defaults + given)
    except OpError as error:
        raise OpError(f"{op.name}: {error}") from None


def example_program(op: Op, dtype: str, attrs: Attrs | None = None) -> Program:
    """The op's example in some dtype."""
    attrs = parse_example_attrs(op, dtype) if attrs is None else attrs
    specs = {name: spec_of(array) for name, array in example_inputs(op, dtype).items()}
    return lower(
        Registry([op]), Graph.of_op(op.name, specs, None, attrs.structure()), [attrs], specs
    )


def kernels_of(program: Program) -> list[Body]:
    tasks = program.plan(tiled=False).tasks
    return list(dict.fromkeys(trace(task.kernel) for task in tasks if isinstance(task, Pass)))


def source_of(program: Program, attrs: Attrs, backend: str) -> str:
    """One file that compiles as it is. Several kernels are numbered in the order they run."""
    kernels = kernels_of(program)
    suffixes = {k: f"_{number}" * (len(kernels) > 1) for number, k in enumerate(kernels)}
    entry_point, comment = (cuda.ENTRY_POINT, "//") if backend == "cuda" else ("@kernel", ";")
    legends, lines = Legends(program, attrs), []
    for task in program.plan(tiled=False).tasks:
        if isinstance(task, Pass):
            lines.append(f"Launch {entry_point}{suffixes[trace(task.kernel)]} with:")
            lines += [f"  {line}" for line in legends.of(task, backend)]
        else:
            lines += [f"Do {OTHER_TASKS[type(task)]}, which is not in this file."]
    texts = ["".join(f"{comment} {line}\n" for line in lines)]
    for kernel, suffix in suffixes.items():
        text = _rendered(kernel, backend).replace(entry_point, entry_point + suffix)
        is_wrapped = backend == "cuda" and suffix
        texts.append(f"namespace kernel{suffix} {{\n{text}}}\n" if is_wrapped else text)
    return "\n".join(texts)


def _rendered(kernel: Body, backend: str) -> str:
    if backend == "cuda":
        return cuda.render(kernel)
    from opserve_kernels.backends.llvm import render as llvm

    return llvm.render(kernel)
