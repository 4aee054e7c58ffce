"""The indices that a program computes from its shapes alone.

Exported transformers read their mask at row·length + position. Only the values show that each row
then picks from its own mask.
"""

from collections.abc import Sequence

import numpy as np

from opserve_kernels.backends.numpy.backend import NumpyBackend
from opserve_kernels.compiler.program import Program
from opserve_kernels.dtypes import NUMPY_DTYPES, HostArray
from opserve_kernels.execute import execute
from opserve_kernels.ir.parameter import Parameter
from opserve_kernels.ir.steps import Check, Constant, Gather, Map, Step
from opserve_kernels.ir.tensor import Storage, Tensor
from opserve_kernels.ops.attrs import Attrs
from opserve_kernels.rows.views import RowAxis

_MOST_BYTES = 32 << 20  # of arithmetic. Past it, the indices count as unknown.


def _flat(storage: Storage) -> Tensor:
    return Tensor(storage.id, storage.dtype, (storage.size,), storage.size, storage, (1,))


def _is_random(step: Step) -> bool:
    arguments = step.arguments if isinstance(step, Map) else ()
    return any(isinstance(a, Parameter) and a.kind == "draws" for a in arguments)


def known_indices(program: Program, attrs: Sequence[Attrs]) -> dict[Storage, HostArray]:
    """The values of each gather's index that depends on no input."""
    steps: list[Step] = [Constant(_flat(s), (), values) for s, values in program.constants.items()]
    known, wanted = set(program.constants), {}
    for step in program.steps:
        if isinstance(step, Gather) and (index := step.reads[1].storage) in known:
            wanted[str(index.id)] = _flat(index)
        is_known = all(tensor.storage in known for tensor in step.reads)
        if is_known and not isinstance(step, Check) and not _is_random(step):
            steps.append(step)
            known.add(step.out.storage)
    part = Program({}, wanted, steps)
    if not wanted or part.bytes_touched + part.flops > _MOST_BYTES:
        return {}
    values = {name: np.empty(t.size, NUMPY_DTYPES[t.dtype]) for name, t in wanted.items()}
    execute(NumpyBackend(threads=1).compile(part), attrs, {}, values)
    return {tensor.storage: values[name] for name, tensor in wanted.items()}


def row_indices(
    step: Gather, values: HostArray, axis: RowAxis | None, rows: int
) -> tuple[HostArray, RowAxis | None] | None:
    """The places that each row picks, if they are the same for all, and the source's row axis.

    `values` is the storage of the step's index. Its repeated axes are returned with size 1.
    """
    index, count = step.reads[1], step.reads[0].shape[1]
    shape = [size if stride else 1 for size, stride in zip(index.shape, index.strides, strict=True)]
    strides = [stride * values.itemsize for stride in index.strides]
    given = np.ndarray(shape, values.dtype, values, index.offset * values.itemsize, strides)
    places = np.where(given < 0, given + np.int64(count), given).clip(0, count - 1)
    of_source = None if axis is None or axis.number == 1 else axis
    if axis is None or shape[axis.number] == 1:
        return places, of_source
    by_row = places.reshape(
        int(np.prod(shape[: axis.number])), -1, rows, axis.run, *shape[axis.number + 1 :]
    )
    by_row = np.moveaxis(by_row, 2, 0)
    shape[axis.number] //= rows
    first, run = by_row[0], count // rows
    if (by_row == first).all():
        return first.reshape(shape), of_source
    is_shifted = all((own == first + row * run).all() for row, own in enumerate(by_row))
    if axis.number == 1 and count == run * rows and is_shifted and first.max() < run:
        return first.reshape(shape), RowAxis(1, run)
    return None
