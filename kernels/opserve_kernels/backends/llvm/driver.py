"""The tile loop in driver.ll, which every kernel shares."""

from importlib.resources import files
from string import Template

from opserve_kernels.backends.llvm.vectors import LANES

TILE = 1024  # elements; the staged operands of a tile stay in the first-level cache
READ, WRITE, BROADCAST = range(3)


def driver_source() -> str:
    template = Template((files(__package__) / "driver.ll").read_text())
    return template.substitute(TILE=TILE, LANES=LANES)
