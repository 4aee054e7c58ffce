import pytest

from tests.support.simulated_gpu.machine import Machine


@pytest.fixture
def machine(tmp_path):
    pytest.importorskip("cupy", reason="the pool looks for CuPy before it starts a GPU worker")
    return Machine(tmp_path)


@pytest.fixture
def driverless_cupy():
    cupy = pytest.importorskip("cupy")
    if cupy.cuda.runtime.driverGetVersion():
        pytest.skip("needs a machine with no NVIDIA driver")
    return cupy
