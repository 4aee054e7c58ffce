"""Vector IR that the renderers share."""

import struct

from opserve_kernels.dtypes import DTYPES, FLOATS
from opserve_kernels.ir.formula.expr import Instruction
from opserve_kernels.ir.formula.kernel import LANES

CACHE_LINE = 64

TYPES = {name: dtype.llvm for name, dtype in DTYPES.items()}


def vector_type(dtype: str, lanes: int = LANES) -> str:
    return f"<{lanes} x {TYPES[dtype]}>"


def constant(instruction: Instruction) -> str:
    dtype, bits = instruction.dtype, instruction.immediate
    if dtype not in FLOATS:
        return f"splat ({TYPES[dtype]} {bits})"
    if dtype == "float32":  # IR spells every float constant as a double
        (bits,) = struct.unpack("q", struct.pack("d", *struct.unpack("f", struct.pack("i", bits))))
    return f"splat ({TYPES[dtype]} 0x{bits % 2**64:016X})"


def splat(name: str, element: str, value: str, lanes: int) -> list[str]:
    vector = f"<{lanes} x {element}>"
    return [
        f"{name}.one = insertelement {vector} poison, {element} {value}, i32 0",
        f"{name} = shufflevector {vector} {name}.one, {vector} poison, "
        f"<{lanes} x i32> zeroinitializer",
    ]


def vector_of(element: str, values: list[int]) -> str:
    return "<" + ", ".join(f"{element} {value}" for value in values) + ">"


def transposed(name: str, element: str, side: int) -> list[str]:
    """From the rows NAME1.0, NAME1.1 and so on of a square, makes its columns NAME{side}.0 and so
    on. Each round swaps the off-diagonal quarters of blocks twice the size of the last round's."""
    vector, lines = f"<{side} x {element}>", []
    for size in (1 << n for n in range(side.bit_length() - 1)):
        for row in range(side):
            upper, lower = f"{name}{size}.{row & ~size}", f"{name}{size}.{row | size}"
            lanes = [side * bool(n & size) + (n & ~size | row & size) for n in range(side)]
            lines.append(
                f"{name}{2 * size}.{row} = shufflevector {vector} {upper}, {vector} {lower}, "
                f"<{side} x i32> {vector_of('i32', lanes)}"
            )
    return lines
