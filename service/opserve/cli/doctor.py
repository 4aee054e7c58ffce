"""Name each device, or what is missing to use it, and check every op on each back end.

Each back end is checked against known answers, and then against another back end. The exit status
is 1 if an answer is wrong or a visible GPU cannot be used. Having no GPU is not a failure.
"""

import argparse

from tqdm import tqdm

from opserve.version import VERSION
from opserve_kernels.backends import open_backend
from opserve_kernels.backends.base import Backend
from opserve_kernels.backends.cuda import gpu
from opserve_kernels.errors import BackendError
from opserve_kernels.ops.registry import Registry, builtin_ops
from opserve_kernels.selftest import check_backend, compare_ops
from opserve_kernels.source import example_dtypes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command takes no arguments."""


def _say(subject: str, text: object) -> None:
    print(f"  {subject:<8} {text}", flush=True)


def _report_gpu_requirements() -> dict[str, str]:
    """Print the state of each GPU requirement, and return why any are missing."""
    missing: dict[str, str] = {}
    for name, describe in gpu.REQUIREMENTS.items():
        try:
            _say(name, describe())
        except BackendError as error:
            repeated = str(error) == missing.get("CuPy")
            _say(name, "not checked without CuPy" if repeated else f"missing: {error}")
            missing[name] = str(error)
    return missing


def _open(label: str, name: str, index: int = 0) -> Backend | None:
    try:
        backend = open_backend(name, gpu=index)
    except BackendError as error:
        _say(label, f"cannot run: {error}")
        return None
    _say(label, f"{backend.description}, {backend.memory_bytes / 2**30:.1f} GiB")
    return backend


def _check(label: str, backend: Backend, peer: Backend | None, ops: Registry) -> bool:
    try:
        check_backend(backend, ops)
        if peer is None:
            _say(label, "ok: gelu and mul; the other ops need a second back end to compare with")
            return True
        total = sum(len(example_dtypes(op)) for op in ops.values())
        cases = tqdm(compare_ops(backend, peer, ops), total=total, leave=False, disable=None)
        wrong = [case for case, agree in cases if not agree]
    except (RuntimeError, MemoryError) as error:  # go on to check the other devices
        _say(label, f"FAILED: {error}")
        return False
    if wrong:
        _say(label, f"FAILED: differs from {peer.name} for {', '.join(wrong)}")
    else:
        _say(label, f"ok: {len(ops)} ops agree with {peer.name} in every dtype ({total} cases)")
    return not wrong


def run(arguments: argparse.Namespace) -> int:
    print(f"opserve {VERSION}\nFor a GPU")
    gpus = 0 if "driver" in _report_gpu_requirements() else gpu.count_gpus()
    print("Devices")
    llvm, numpy = (_open(name, name) for name in ("llvm", "numpy"))
    cards = {f"cuda:{n}": _open(f"cuda:{n}", "cuda", n) for n in range(gpus)}
    print("Checks")
    pairs = {"llvm": (llvm, numpy), "numpy": (numpy, llvm)}
    pairs |= {label: (card, llvm or numpy) for label, card in cards.items()}
    ops = builtin_ops()
    passed = [
        _check(label, backend, peer, ops) for label, (backend, peer) in pairs.items() if backend
    ]
    return 0 if all(passed) and all(cards.values()) else 1
