"""Run an executable on named arrays."""

import time
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from opserve_kernels.backends.base import Array, Executable
from opserve_kernels.dtypes import HostArray
from opserve_kernels.errors import StoppedError
from opserve_kernels.ops.attrs import Attrs

NEVER = np.zeros(1, np.uint8)


def execute(
    executable: Executable,
    attrs: Sequence[Attrs],
    inputs: Mapping[str, Array],
    outputs: Mapping[str, HostArray],
    *,
    resident: Collection[str] = (),
    keep: Collection[str] = (),
    stop: HostArray = NEVER,
    seconds: list[float] | None = None,
) -> dict[str, Array]:
    """Fill `outputs`, and return the results in `keep` in memory that the back end owns.

    All arrays are flat and contiguous. Inputs are host memory, apart from those in `resident`,
    which an earlier call returned. No input is ever written, so kept values may share memory.
    Raises StoppedError soon after the one byte of `stop` is set. If there is a list `seconds`,
    the time of each of the plan's tasks is added to it.
    """
    backend, program, plan = executable.backend, executable.program, executable.plan
    arrays = {tensor.storage: inputs[name] for name, tensor in program.inputs.items()}
    arrays.update(program.constants)
    kept = {}
    if keep:
        owned = {program.inputs[name].storage for name in resident}
        for name in keep:
            storage = program.results[name].storage
            if storage not in arrays:
                arrays[storage] = backend.empty(storage.dtype, storage.size)
            elif storage not in owned:
                arrays[storage] = backend.upload(arrays[storage])
            owned.add(storage)
            kept[name] = arrays[storage]
    for name, output in outputs.items():
        arrays.setdefault(program.results[name].storage, output)
    slots = [arrays[storage] for storage in (*plan.inputs, *plan.results)]
    run = executable.run(attrs, slots, stop, by_task=seconds is not None)
    started = time.perf_counter()
    for has_ended_a_task in run:
        if seconds is None or not has_ended_a_task:
            run.close()
            raise StoppedError
        seconds.append(time.perf_counter() - started)
        started = time.perf_counter()
    for name, output in outputs.items():
        if output.size and (array := arrays[program.results[name].storage]) is not output:
            backend.download(array, output)
    return kept
