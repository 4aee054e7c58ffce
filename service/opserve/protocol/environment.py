"""The environment that a worker should start in. Libraries read these only as they load."""

WORKER_ENVIRONMENT = {
    # The kernels' own threads share out matrix products, so BLAS needs none that would spin.
    "OPENBLAS_NUM_THREADS": "1",
    # glibc would hand each freed intermediate back to the system, and fault it in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}
