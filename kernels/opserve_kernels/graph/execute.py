"""Run a checked program on a back end."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from opserve_kernels.attrs import Attrs
from opserve_kernels.backends.base import Array, Backend
from opserve_kernels.dtypes import NUMPY_DTYPES, HostArray
from opserve_kernels.errors import OpError, StoppedError
from opserve_kernels.graph.check import Program
from opserve_kernels.graph.fuse import Launch, Read, Task
from opserve_kernels.steps import CheckIndices, Matmul, Reduce


def execute(
    program: Program,
    attrs: Sequence[Attrs],
    backend: Backend,
    inputs: Mapping[str, Array],
    outputs: Mapping[str, HostArray],
    *,
    resident: Collection[str] = (),
    keep: Collection[str] = (),
    should_stop: Callable[[], bool] = bool,
) -> dict[str, Array]:
    """Fill `outputs`, and return the results in `keep` in memory that the back end owns.

    All arrays are flat and contiguous. Inputs are host memory, apart from those in `resident`,
    which an earlier call returned. No input is ever written, so kept values may share memory.
    """
    plan, on_host = program.plan, backend.on_host
    values = {tensor.id: inputs[name] for name, tensor in program.inputs.items()}
    borrowed: set[int] = set()
    kept: Collection[int] = ()
    if keep or not on_host:
        borrowed = {tensor.id for name, tensor in program.inputs.items() if name not in resident}
        kept = {program.results[name].id for name in keep}
    memory: dict[int, Array] = {}  # by home, for homes that no value has moved into yet
    for name, output in outputs.items():
        result = program.results[name].id
        if result not in kept and (on_host or result in plan.streamed):
            memory.setdefault(result, output)
    try:
        for task, writes, frees in zip(plan.tasks, plan.writes, plan.frees, strict=True):
            if should_stop():
                raise StoppedError
            if not on_host:
                for value in borrowed.intersection(t.id for t in task.reads) - plan.streamed:
                    values[value] = backend.upload(values[value])
                    borrowed.remove(value)
            for value, home, dtype, size in writes:
                if home not in memory:
                    memory[home] = backend.empty(dtype, size)
                values[value] = memory.pop(home) if home == value else memory[home]
            _run(task, attrs, backend, values)
            for value in frees:
                del values[value]
        for name, output in outputs.items():
            if output.size and values[program.results[name].id] is not output:
                backend.download(values[program.results[name].id], output)
        results = {}
        for name in keep:
            tensor = program.results[name]
            if tensor.size == 0:
                results[name] = backend.empty(tensor.dtype, 0)
            else:
                array = values[tensor.id]
                results[name] = backend.upload(array) if tensor.id in borrowed else array
        return results
    finally:
        backend.finish()


def _run(task: Task, attrs: Sequence[Attrs], backend: Backend, values: Mapping[int, Array]) -> None:
    if isinstance(task, Launch):
        arguments: list[Any] = [
            ((values[source.id], source.layout) if source.layout else values[source.id])
            if isinstance(source, Read)
            else source.read(attrs[source.node] if attrs else None)
            for source in task.sources
        ]
        backend.launch(task.kernel, task.size, arguments, [values[t.id] for t in task.writes])
    elif isinstance(task, Matmul):
        backend.matmul(
            task, values[task.reads[0].id], values[task.reads[1].id], values[task.out.id]
        )
    elif isinstance(task, Reduce):
        backend.reduce(task, values[task.reads[0].id], values[task.out.id])
    elif task.reads[0].size:
        _check_indices(task, backend, values[task.reads[0].id])


def _check_indices(check: CheckIndices, backend: Backend, array: Array) -> None:
    (tensor,) = check.reads
    indices = np.empty(tensor.size, NUMPY_DTYPES[tensor.dtype])
    backend.download(array, indices)
    outside = (indices < 0) | (indices >= check.limit)
    if outside.any():
        first = outside.argmax()
        place = [int(i) for i in np.unravel_index(first, tensor.shape)] if tensor.rank else []
        raise OpError(
            f"{check.subject}: expected indices in [0, {check.limit}), "
            f"got {indices[first]} at {place}"
        )
