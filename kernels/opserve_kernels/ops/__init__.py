"""Every op, found by importing each file in this folder."""

import importlib
import pkgutil

from opserve_kernels.errors import OpError, unknown_name
from opserve_kernels.record import Op

OPS: dict[str, Op] = {
    value.name: value
    for module in pkgutil.iter_modules(__path__)
    for value in vars(importlib.import_module(f"{__name__}.{module.name}")).values()
    if isinstance(value, Op)
}


def find_op(name: str) -> Op:
    if name not in OPS:
        raise OpError(unknown_name("op", name, OPS))
    return OPS[name]
