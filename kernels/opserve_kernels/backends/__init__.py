"""The back ends. LLVM and CuPy are imported only when one is opened."""

from opserve_kernels.backends.base import Backend
from opserve_kernels.errors import BackendError, OpError, unknown_name
from opserve_kernels.host import usable_cores

BACKENDS = ("llvm", "numpy", "cuda")


def open_backend(name: str, *, threads: int | None = None, gpu: int = 0) -> Backend:
    """Raise BackendError, saying what is missing, if the back end cannot run here."""
    if name == "numpy":
        from opserve_kernels.backends.numpy.backend import NumpyBackend

        return NumpyBackend(threads or usable_cores())
    if name == "llvm":
        try:
            from opserve_kernels.backends.llvm.backend import LlvmBackend
        except (ImportError, OSError) as error:
            raise BackendError(f"llvmlite did not load: {error}") from None
        return LlvmBackend(threads or usable_cores())
    if name == "cuda":
        from opserve_kernels.backends.cuda.backend import CudaBackend
        from opserve_kernels.backends.cuda.gpu import Gpu

        return CudaBackend(Gpu(gpu))
    raise OpError(unknown_name("back end", name, BACKENDS))


def open_cpu_backend(threads: int | None = None) -> tuple[Backend, str | None]:
    """Open the best CPU back end. If that is not `llvm`, also return the reason."""
    try:
        return open_backend("llvm", threads=threads), None
    except BackendError as error:
        return open_backend("numpy", threads=threads), str(error)
