"""What can be told of a graph's inputs and outputs before their shapes are known."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from opserve_kernels.dtypes import EVERY_DTYPE, FLOATS, Spec
from opserve_kernels.errors import OpError, quote
from opserve_kernels.graph.lists import usual_float
from opserve_kernels.graph.model import GRAD_SUFFIX, Graph
from opserve_kernels.ops.attrs import Attrs
from opserve_kernels.ops.record import Input, Op
from opserve_kernels.ops.registry import Registry


def check_names(graph: Graph, given: Sequence[str]) -> None:
    """Check that each value is defined once, and before it is used."""
    known: set[str] = set()

    def define(subject: str, name: str) -> None:
        is_upstream = name == f"{graph.backward}{GRAD_SUFFIX}" and subject == "arguments"
        is_gradient = graph.backward is not None and name.endswith(GRAD_SUFFIX)
        if name in known or (is_gradient and not is_upstream):
            raise OpError(
                f"{subject}: expected each value to be named once, got {quote(name)} again"
            )
        known.add(name)

    def use(subject: str, name: str) -> None:
        base = name.removesuffix(GRAD_SUFFIX) if graph.backward in known else name
        if base not in known:
            raise OpError(
                f"{subject}: expected the name of an argument, an input, a workspace tensor or an "
                f"earlier node's output, got {quote(name)}"
            )

    for name in given:
        define("arguments", name)
    for index, node in enumerate(graph.nodes):
        for port, name in node.inputs:
            use(f"{graph.label(index)}: {port}", name)
        for port, name in node.outputs:
            define(f"{graph.label(index)}: {port}", name)
    if graph.backward is not None:
        use("backward", graph.backward)
    for name in graph.wanted:
        use("outputs", name)


def inputs_of(
    ops: Registry, graph: Graph, arguments: Sequence[str], weights: Mapping[str, Spec]
) -> dict[str, Input]:
    """The graph's inputs. Each accepts the dtypes that all the nodes which read it accept."""
    readers: defaultdict[str, list[Input]] = defaultdict(list)
    for node in graph.nodes:
        for port, value in node.inputs:
            readers[value].append(ops[node.op].input(port))
    inputs, shared = {}, usual_float(weights.values())
    for name in (*arguments, *weights):
        first, *rest = readers[name] or [Input(EVERY_DTYPE, optional=False)]
        dtypes = tuple(d for d in first.dtypes if all(d in other.dtypes for other in rest))
        if name in weights and weights[name].dtype not in dtypes:
            expected, got = " or ".join(dtypes) or "that all its readers take", weights[name].dtype
            raise OpError(f"{quote(name)}: expected the dtype {expected}, got {got}")
        if not dtypes:
            raise OpError(f"{quote(name)}: expected the nodes that read it to take a common dtype")
        asked = (reader.list_dtype for reader in readers[name] if reader.list_dtype in dtypes)
        usual = shared if shared in dtypes else None
        list_dtype = weights[name].dtype if name in weights else next(asked, usual)
        inputs[name] = Input(dtypes, name in weights, list_dtype)
    return inputs


def output_dtypes(
    ops: Registry, graph: Graph, attrs: Sequence[Attrs], inputs: Mapping[str, Input]
) -> dict[str, str]:
    """Every value's dtype, for inputs of the dtypes that bare lists would have."""
    dtypes = {name: declared.usual_dtype for name, declared in inputs.items()}

    def dtype_of(value: str) -> str:
        return dtypes.get(value) or dtypes[value.removesuffix(GRAD_SUFFIX)]

    for node, own in zip(graph.nodes, attrs, strict=True):
        op = ops[node.op]
        data = (dtype_of(value) for port, value in node.inputs if op.input(port).is_float)
        usual = getattr(own, "dtype", None) or next(data, "float32")
        fixed = op.stored.output_dtypes or (_fixed_dtypes(op) if op.reference.example else {})
        for port, value in node.outputs:
            dtypes[value] = usual if op.derived_from else fixed.get(port, usual)
    return {value: dtype_of(value) for value in graph.wanted}


@functools.cache
def _fixed_dtypes(op: Op) -> dict[str, str]:
    """The dtypes of a built-in op's masks and indices, which do not depend on its inputs."""
    if op.derived_from or "dtype" in op.attrs.model_fields:
        return {}
    results = op.lower_example(op.example_inputs)
    return {name: result.dtype for name, result in results.items() if result.dtype not in FLOATS}
