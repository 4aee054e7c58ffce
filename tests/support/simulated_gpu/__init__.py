"""The real CUDA back end on a simulated GPU, which runs the real CUDA source on the CPU."""

from opserve_kernels.backends.cuda.backend import CudaBackend
from tests.support.simulated_gpu.device import SimulatedGpu

__all__ = ["SimulatedGpu", "simulated_backend"]


def simulated_backend(**options):
    """Takes CudaBackend's `chunk_elements` and `max_blocks`, and SimulatedGpu's options."""
    sizes = {name: options.pop(name) for name in ("chunk_elements", "max_blocks") & options.keys()}
    return CudaBackend(SimulatedGpu(**options), **sizes)
