"""How long the service takes to be ready, and each kernel to be compiled."""

import statistics
import time

import httpx
import numpy as np

from bench.processes import opserve
from bench.report import Report, at_most
from opserve_client import Client
from opserve_kernels.dtypes import FLOATS, NUMPY_DTYPES
from opserve_kernels.ops import OPS


def _seconds_to_ready() -> float:
    with httpx.Client() as http:
        started = time.perf_counter()
        with opserve("--device", "auto") as served:
            http.get(f"{served.url}/readyz").raise_for_status()
            return time.perf_counter() - started


def _first_uses() -> list[tuple[float, str]]:
    times = []
    with opserve() as served, Client(served.url) as ops:
        for op in OPS.values():
            for dtype in FLOATS:
                floats = [name for name in op.example_inputs if op.inputs[name].is_float]
                if all(dtype in op.inputs[name].dtypes for name in floats):
                    typed = {n: np.array(op.example_inputs[n], NUMPY_DTYPES[dtype]) for n in floats}
                    started = time.perf_counter()
                    ops.call(op.name, {**op.example_inputs, **typed}, op.example_attrs)
                    times.append((time.perf_counter() - started, f"{op.name} {dtype}"))
    return times


def measure() -> Report:
    ready = statistics.median(_seconds_to_ready() for _ in range(5))
    return Report(
        [
            at_most("seconds from starting to ready", 3, ready),
            at_most("seconds for an op's first call, at worst", 0.3, *max(_first_uses())),
        ]
    )
