"""Check a back end against answers worked out without it."""

import math
from typing import Any

import numpy as np

from opserve_kernels.backends.base import Backend
from opserve_kernels.errors import BackendError
from opserve_kernels.local import run_on
from opserve_kernels.ops import OPS


def check_backend(backend: Backend) -> None:
    """Run a kernel and a matrix product, and raise BackendError unless both are right."""
    points = np.linspace(-3, 3, 67, dtype=np.float32)
    gelu = run_on(backend, OPS["gelu"], {"x": points}, {}, None, {})["out"]
    if not np.allclose(gelu, [x * math.erfc(-x / math.sqrt(2)) / 2 for x in points], 1e-5, 1e-7):
        raise BackendError(f"gelu gave a wrong answer on {backend.device}")
    # 2048.25 needs more bits than TF32 has.
    factors: dict[str, Any] = {"x": [[2048.25, 1, 0], [1, 2, 3]], "y": [[1, 0], [0, 2], [4, -1]]}
    product = run_on(backend, OPS["mul"], factors, {}, None, {})["out"]
    if product.tolist() != [[2048.25, 2], [13, 1]]:
        raise BackendError(f"mul gave a wrong answer on {backend.device}")
