import subprocess
import sys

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


def test_threads_may_make_the_first_calls_together():
    command = [sys.executable, "-c", FIRST_USE_FROM_MANY_THREADS]
    assert subprocess.check_output(command, text=True) == f"{list(range(0, 16, 2))}\n"
