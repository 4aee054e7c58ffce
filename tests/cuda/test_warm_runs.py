"""What a warm run asks of the simulated GPU, and the memory that stays between runs."""

import ctypes
import threading
from collections import Counter

import numpy as np
import pytest

from bench.gpu_model import Encoder
from opserve_kernels.backends.cuda.backend import CudaBackend
from tests.cuda.programs import assert_same_bits, graph_job, llvm, run_op
from tests.graphs.support import execute
from tests.support.simulated_gpu import SimulatedGpu, simulated_backend

COMMANDS = ("launch", "gemm", "copy_in", "copy_out")


class CountingGpu(SimulatedGpu):
    """Does no work, and so takes any size. Every check reads as passed."""

    def __init__(self):
        super().__init__(memory_bytes=80 << 30)

    def load(self, source):
        return source

    def allocate(self, size, itemsize):
        array = super().allocate(1, 1)
        self._reserved[array.address] = size * itemsize
        return array

    def launch(self, *_):
        self._enter("launch")

    def gemm(self, *_):
        self._enter("gemm")

    def copy_in(self, *_):
        self._enter("copy_in")

    def copy_out(self, host, device, nbytes, stream):
        self._enter("copy_out")
        ctypes.memset(host, 0x3F, min(nbytes, 64))


def counted(backend, work):
    before = Counter(backend.gpu.counts)
    work()
    return backend.gpu.counts - before


def encoder_call(backend, weights, batch, length):
    inputs = weights | {"tokens": np.zeros((batch, length), np.int64)}
    program, attrs = Encoder().program(inputs)
    executable, resident = backend.compile(program), weights.keys() - {"tokens"}
    arrays = {name: backend.empty("float32", weights[name].size) for name in resident}
    arrays["tokens"] = inputs["tokens"].ravel()
    outputs = {name: np.empty(t.size, np.float32) for name, t in program.results.items()}
    return lambda: execute(executable, attrs, arrays, outputs, resident=resident)


@pytest.fixture(scope="module")
def weights():
    return Encoder().inputs(1, 1)


@pytest.mark.parametrize("shape", [(1, 16), (3, 7), (32, 128), (256, 512)], ids=str)
def test_an_encoder_takes_few_commands_no_allocation_and_one_wait(shape, weights):
    backend = CudaBackend(CountingGpu())
    (call := encoder_call(backend, weights, *shape))()
    counts = counted(backend, call)
    assert sum(counts[name] for name in COMMANDS) <= 110
    assert counts["gemm"] == 36
    assert (counts["copy_in"], counts["copy_out"]) == (1, 2)  # the tokens; the result and a check
    assert (counts["allocate"], counts["pin"], counts["synchronize"]) == (0, 0, 1)


def test_waits_follow_the_gpus_own_time(weights):
    backend = CudaBackend(CountingGpu())
    small, large = (encoder_call(backend, weights, *shape) for shape in [(32, 128), (256, 512)])
    small(), large()
    backend.queue_seconds = 0.02
    assert counted(backend, small)["synchronize"] == 1
    assert 4 < counted(backend, large)["synchronize"] < 20


def test_a_second_run_gets_its_own_scalars_seeds_and_memory():
    x, backend = np.linspace(-1, 1, 99, dtype=np.float32), simulated_backend()
    jobs = [
        graph_job([("dropout", "x", "y", {"seed": n, "p": n / 4})], {"x": n * x}, ["y"])
        for n in (1, 2, 3)
    ]
    executable, held = backend.compile(jobs[0].program), []
    for job in jobs:
        execute(executable, job.attrs, job.inputs, {"y": (out := np.empty_like(x))})
        assert_same_bits(out, job.run(llvm())["y"])
        held.append(backend.memory.borrow(x.nbytes))  # so the next run has other addresses


def test_constants_stay_on_the_device_until_it_is_idle():
    x, backend = np.ones((1, 5, 1, 4), np.float32), simulated_backend()

    heads = dict.fromkeys(["query", "key", "value"], x)

    def call():
        assert_same_bits(run_op(backend, "attention", heads)["out"], x)

    call()
    assert counted(backend, call)["bytes_in"] == 3 * x.nbytes
    backend.trim()
    assert backend.used_bytes() == 0
    assert counted(backend, call)["bytes_in"] > 3 * x.nbytes


def test_after_100_growing_calls_the_pool_holds_little_more_than_what_is_kept():
    backend, kept = CudaBackend(CountingGpu()), []
    nodes = [("matmul", "x y", "wide", {}), ("matmul", "wide x", "out", {})]
    for rows in range(128, 101 * 128, 128):
        x = np.zeros((rows, 16), np.float32)
        job = graph_job(nodes, {"x": x, "y": x.T.copy()}, ["out"])
        flat = {name: array.ravel() for name, array in job.inputs.items()}
        kept.append(execute(backend.compile(job.program), job.attrs, flat, {}, keep=["out"]))
        assert backend.gpu.used_bytes < (128 << 20) + 3 * 4 * rows**2
    live = sum(4 * 16 * rows for rows in range(128, 101 * 128, 128))
    assert backend.gpu.used_bytes > 10 * live
    backend.trim()
    assert live <= backend.gpu.used_bytes == backend.used_bytes() < 1.125 * live


def test_a_programs_kernels_compile_side_by_side(monkeypatch):
    monkeypatch.setattr("opserve_kernels.backends.cuda.backend.usable_cores", lambda: 2)
    backend, both = CudaBackend(CountingGpu()), threading.Barrier(2)
    backend.gpu.load = lambda source: (both.wait(30), source)
    inputs = {"x": np.ones(3, np.float32), "y": np.ones(4, np.float32)}
    job = graph_job([("exp", "x", "a", {}), ("gelu", "y", "b", {})], inputs, ["a", "b"])
    assert len(backend.compile(job.program).code) == 2
