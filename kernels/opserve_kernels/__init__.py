"""opserve's ops, in this process. Only the names in `__all__` are public."""

from opserve_kernels.errors import BackendError, OpError
from opserve_kernels.local import run

__all__ = ["BackendError", "OpError", "run"]
