"""A test record for every op, under the op's name, found by importing each file here."""

import importlib
import pkgutil

from tests.ops.record import Record

RECORDS = {
    name.lower(): value
    for module in pkgutil.iter_modules(__path__)
    for name, value in vars(importlib.import_module(f"{__name__}.{module.name}")).items()
    if isinstance(value, Record)
}
