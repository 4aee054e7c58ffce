import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opserve_kernels import run

FIRST_USE_FROM_MANY_THREADS = """
import gc, threading
from concurrent.futures import ThreadPoolExecutor
import opserve_kernels, opserve_kernels.backends.llvm.backend

together = threading.Barrier(8)

def double(number):
    together.wait()
    for _ in range(3):
        out = opserve_kernels.run("scale", {"x": number}, {"scale": 2}, threads=number + 1)["out"]
        gc.collect()
    return int(out)

print(list(ThreadPoolExecutor(8).map(double, range(8))))
"""


@pytest.mark.slow
def test_threads_may_make_the_first_calls_together():
    command = [sys.executable, "-c", FIRST_USE_FROM_MANY_THREADS]
    assert subprocess.check_output(command, text=True) == f"{list(range(0, 16, 2))}\n"


def test_threads_may_run_large_calls_together():
    """Only one at a time has the helpers."""

    def total(number):
        x = np.full((300, 2000), number, np.float32)
        return {float(run("sum", {"x": x}, threads=3)["out"]) for _ in range(30)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(total, range(4))) == [{600_000.0 * n} for n in range(4)]


AFTER_A_FORK = """
import os, numpy as np, opserve_kernels

def total():
    return int(opserve_kernels.run("sum", {"x": np.ones(1 << 22)}, threads=3)["out"])

total()
if os.fork() == 0:
    print(total(), len(os.listdir("/proc/self/task")), flush=True)
    os._exit(0)
os.wait()
total()  # so the helpers are still awake as Python shuts down
"""


def test_a_forked_child_has_helpers_of_its_own():
    command = [sys.executable, "-W", "ignore", "-c", AFTER_A_FORK]
    assert subprocess.check_output(command, text=True) == f"{1 << 22} 3\n"
