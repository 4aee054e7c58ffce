"""Build CUDA source as a shared object with g++, and run it over a simulated grid."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

from opserve_kernels.backends.cuda.render import THREADS

HERE = Path(__file__).parent
FLAGS = (
    *("-x", "c++", "-std=c++17", "-O0", "-w", "-pipe", "-shared", "-fPIC", "-fno-exceptions"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-gnu-unique", f"-DBLOCK_THREADS={THREADS}"),
    *("-fsanitize=kernel-address", "--param=asan-instrumentation-with-call-threshold=0"),
    *("--param=asan-stack=0", "--param=asan-globals=0", "-Wl,-Bsymbolic", "-nodefaultlibs"),
)
LIBRARIES = ("-lm", "-lc", "-lgcc")
_running = threading.Lock()  # the thread's and block's numbers are globals


@functools.cache
def build(source):
    text = "\n".join([(HERE / "shim.h").read_text(), source, (HERE / "grid.h").read_text()])
    folder = Path(tempfile.gettempdir(), f"opserve-simulated-gpu-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    path = folder / f"{hashlib.sha256(repr((text, FLAGS)).encode()).hexdigest()}.so"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            partial = Path(scratch, path.name)
            command = ["g++", *FLAGS, "-", "-o", partial, *LIBRARIES]
            built = subprocess.run(command, input=text, capture_output=True, text=True)
            assert built.returncode == 0, built.stderr
            partial.replace(path)
    return ctypes.CDLL(str(path))


def run_grid(library, blocks, skipped, arguments, spans, backwards):
    """Returns the (address, bytes) of the access that a GPU would refuse, if there was one."""
    live, fault = np.array(sorted(spans), np.uint64), np.zeros(2, np.uint64)
    with _running:
        library.run_grid(
            arguments,
            ctypes.c_uint(blocks),
            ctypes.c_uint(skipped),
            backwards,
            live.ctypes,
            ctypes.c_long(len(live)),
            fault.ctypes,
        )
    return fault.tolist() if fault.any() else None
