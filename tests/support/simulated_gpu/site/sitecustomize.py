"""Python runs this at start-up in any process that has this folder on its PYTHONPATH."""

import importlib
import sys
import types


def _forward(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(importlib.import_module("tests.support.simulated_gpu.stand_in"), name)


gpu = types.ModuleType("opserve_kernels.backends.cuda.gpu")
gpu.__getattr__ = _forward
sys.modules[gpu.__name__] = gpu
