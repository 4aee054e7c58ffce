"""A memory copy that reads plus writes as many bytes as an elementwise op does."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from bench.cases import ELEMENTWISE, Array, Case, Run, element

_THREADS = ThreadPoolExecutor()


def prepare(case: Case, inputs: dict[str, Array], threads: int) -> Run | None:
    if case.op not in ELEMENTWISE:
        return None
    item = element(case.dtype).itemsize
    written = case.sizes[0] * (item + {"dropout": 1, "rrelu": item}.get(case.op, 0))
    nbytes = (written + sum(array.nbytes for array in inputs.values())) // 2
    parts = threads if nbytes >= 1 << 20 else 1
    sources, targets = (np.array_split(np.ones(nbytes, np.uint8), parts) for _ in range(2))

    def copy() -> None:
        helpers = _THREADS.map(np.copyto, targets[1:], sources[1:])
        np.copyto(targets[0], sources[0])
        list(helpers)

    return copy if parts > 1 else lambda: np.copyto(targets[0], sources[0])
