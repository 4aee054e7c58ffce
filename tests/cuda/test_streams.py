"""Chunks, streams and device memory, on the simulated GPU."""

import numpy as np
import pytest

from opserve_kernels.backends.cuda import backend as cuda_backend
from opserve_kernels.errors import DeviceLostError
from opserve_kernels.local import run_on
from opserve_kernels.ops import OPS
from tests.cuda.kernels import GEOMETRY, assert_same_bits, llvm
from tests.support.simulated_gpu import SimulatedGpu, simulated_backend

X = np.random.default_rng(0).normal(size=(1000, 128)).astype(np.float32)
ELEMENTWISE = {
    "gelu": ({"x": X}, {}),
    "gelu_grad": ({"x": X, "out_grad": X}, {}),
    "dropout": ({"x": X}, {"seed": 1}),
    "dropout along an axis": ({"x": X}, {"seed": 1, "axis": 0}),
    "dropout in inference": ({"x": X}, {"is_test": True}),
    "dropout_grad": ({"mask": (X > 0).view(np.uint8), "out_grad": X}, {}),
    "rrelu": ({"x": X}, {"seed": 1}),
    "rrelu_grad": ({"x": X, "noise": -X, "out_grad": 2 * X}, {}),
    "label_smooth": ({"label": X, "prior_dist": X[0]}, {}),
    "add": ({"x": X, "y": X[0]}, {}),
    "cast": ({"x": X}, {"dtype": "float16"}),
    "adamw": (
        {"param": X, "grad": -X, "moment1": 2 * X, "moment2": X * X},
        {"learning_rate": 0.1, "step": 3},
    ),
}


def assert_matches_llvm(backend, case):
    op, (inputs, attrs) = OPS[case.split()[0]], ELEMENTWISE[case]
    actual, expected = (run_on(each, op, inputs, attrs, None, {}) for each in (backend, llvm()))
    for name in expected:
        assert_same_bits(actual[name], expected[name], name)


@pytest.mark.parametrize("case", ELEMENTWISE)
def test_a_tensor_larger_than_the_device_is_streamed_through_it(case):
    backend = simulated_backend(memory_bytes=X.nbytes // 2, chunk_elements=2048)
    assert_matches_llvm(backend, case)
    assert len(backend.gpu.streams_used - {0}) > 1
    assert backend.used_bytes() == 0


def test_each_byte_crosses_once():
    backend = simulated_backend(**GEOMETRY)
    assert_matches_llvm(backend, "rrelu")
    assert backend.gpu.counts["bytes_in"] == X.nbytes
    assert backend.gpu.counts["bytes_out"] == 2 * X.nbytes


@pytest.mark.parametrize("seed", range(8))
def test_any_interleaving_of_the_streams_gives_the_same_bits(seed):
    assert_matches_llvm(simulated_backend(seed=seed, **GEOMETRY), "dropout along an axis")


class _SkipsAWait(SimulatedGpu):
    """Ignores the first wait that has side streams' work before it, or none."""

    def __init__(self, after_chunks, **options):
        super().__init__(**options)
        self._after_chunks, self._armed = after_chunks, False

    def arm(self):
        self._armed, self.streams_used = True, set()

    def synchronize(self):
        if self._armed and bool(self.streams_used - {0}) == self._after_chunks:
            self._armed = False
        else:
            super().synchronize()


@pytest.mark.parametrize("after_chunks", [False, True])
def test_a_missing_wait_round_the_chunks_would_show(after_chunks):
    def run_with_each_seed():
        for seed in range(8):
            backend = cuda_backend.CudaBackend(_SkipsAWait(after_chunks, seed=seed), **GEOMETRY)
            assert_matches_llvm(backend, "add")  # loading a kernel waits too
            backend.gpu.arm()
            assert_matches_llvm(backend, "add")

    with pytest.raises((AssertionError, DeviceLostError)):
        run_with_each_seed()


def test_a_kernel_is_not_unloaded_while_it_is_queued(monkeypatch):
    monkeypatch.setattr(cuda_backend, "CACHED_KERNELS", 1)
    backend = simulated_backend()
    out = run_on(backend, OPS["softmax"], {"x": X[:3]}, {}, None, {})["out"]
    np.testing.assert_allclose(out, np.exp(X[:3]) / np.exp(X[:3]).sum(1, keepdims=True), 1e-5)
    assert backend.gpu.counts["load"] > 2


def test_new_seeds_rates_and_sizes_load_no_new_kernel():
    backend = simulated_backend()
    for number in range(1, 4):
        attrs = {"seed": number, "p": number / 5, "offset": number}
        run_on(backend, OPS["dropout"], {"x": X[:number]}, attrs, None, {})
    assert backend.gpu.counts["load"] == 1


def test_running_out_of_memory_leaks_nothing():
    backend = simulated_backend(memory_bytes=X.nbytes * 3 // 2, **GEOMETRY)
    with pytest.raises(MemoryError):
        run_on(backend, OPS["mul"], {"x": X, "y": X.T}, {}, None, {})
    assert backend.used_bytes() == 0
    assert_matches_llvm(backend, "gelu")


def test_a_fault_is_reported_by_every_later_call():
    backend = simulated_backend(**GEOMETRY)
    backend.gpu.break_context()
    for case in ("gelu", "add"):
        with pytest.raises(DeviceLostError, match="illegal memory access"):
            assert_matches_llvm(backend, case)
