"""Faults for real workers, which load this from PYTHONPATH. tests/pool/faults.py drives it."""

import os
import sys
import time
import types
from pathlib import Path

FOLDER = Path(os.environ["FAULTS_FOLDER"])


def _note(journal, text):
    with (FOLDER / journal).open("a") as file:
        file.write(f"{text} {os.getpid()}\n")


def _with_faults(execute):
    def execute_with_faults(program, attrs, backend, inputs, *more, **options):
        for name in inputs:
            if name.startswith("@"):
                _note("started", name[1:])
                if name == "@poison":
                    os._exit(9)
                while (FOLDER / f"hold-{name[1:]}-{os.getpid()}").exists():
                    time.sleep(0.005)
        return execute(program, attrs, backend, inputs, *more, **options)

    return execute_with_faults


def _simulated_gpu(index):
    from tests.support.simulated_gpu import SimulatedGpu

    return SimulatedGpu()


def _on_event(event, arguments):
    """A worker imports its back end as it opens its device, by when its runner is loaded."""
    if event != "import":
        return
    if arguments[0] == "opserve_kernels.backends.llvm.backend":
        if (FOLDER / "broken").exists():
            _note("crashed", time.monotonic())
            os._exit(9)
        _note("keys", os.environ.get("OPSERVE_API_KEYS") or "none")
        if runner := sys.modules.get("opserve.worker.runner"):
            runner.execute = _with_faults(runner.execute)
    elif arguments[0] == "opserve_kernels.backends.cuda.backend":
        gpu = sys.modules["opserve_kernels.backends.cuda.gpu"] = types.ModuleType("gpu")
        gpu.Gpu = _simulated_gpu


sys.addaudithook(_on_event)
if version := os.environ.get("FAULTS_VERSION"):
    import opserve.version

    opserve.version.VERSION = version
