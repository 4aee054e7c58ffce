"""The native functions that need an instruction which Python has no word for."""

from opserve_kernels.backends.llvm.native import Field, in_ir
from opserve_kernels.backends.llvm.vectors import splat, transposed

# The side of a block that is transposed in registers, whose rows are then whole cache lines.
SQUARE, WIDE_SQUARE = 16, 8  # the second is for 64-bit elements
SPAN = 32  # the bytes that `fill` and the adders handle at once


def _ir(*lines: str, at: str = "", gives: str = "0") -> str:
    """For each parameter named in `at`, %NAME.p is that address as a pointer."""
    pointers = [f"%{name}.p = inttoptr i64 %{name} to ptr" for name in at.split()]
    return "\n  ".join([*pointers, *lines, f"ret i64 {gives}"])


def _load(element: str, order: str = "") -> str:
    load = f"load {'atomic' * bool(order)} {element}, ptr %address.p {order}, align 1"
    return _ir(f"%n = {load}", f"%v = sext {element} %n to i64", at="address", gives="%v")


def _transpose(element: str, side: int) -> str:
    vector, rows, lines = (
        f"<{side} x {element}>",
        range(side),
        [f"%skip = mul i64 %source_pitch, {side}"],
    )
    for row in rows:
        lines += [
            f"%from{row}.by = mul i64 %source_pitch, {row}",
            f"%from{row} = getelementptr i8, ptr %source.p, i64 %from{row}.by",
            f"%r1.{row} = load {vector}, ptr %from{row}, align 1",
            # The source's rows are too short for the hardware to see a stream in them.
            f"%ahead{row} = getelementptr i8, ptr %from{row}, i64 %skip",
            f"call void @llvm.prefetch.p0(ptr %ahead{row}, i32 0, i32 2, i32 1)",
        ]
    lines += transposed("%r", element, side)
    for row in rows:
        lines += [
            f"%to{row}.by = mul i64 %target_pitch, {row}",
            f"%to{row} = getelementptr i8, ptr %target.p, i64 %to{row}.by",
            f"store {vector} %r{side}.{row}, ptr %to{row}, align 1",
        ]
    return _ir(*lines, at="source target")


def _add(kind: str) -> str:
    return _ir(
        f"%a = load {kind}, ptr %target.p, align 1",
        f"%b = load {kind}, ptr %source.p, align 1",
        f"%sum = fadd {kind} %a, %b",
        f"store {kind} %sum, ptr %target.p, align 1",
        at="source target",
    )


@in_ir(_load("i8", "monotonic"))
def load_flag(address: int) -> int:
    raise NotImplementedError


@in_ir(_load("i16"))
def load_int16(address: int) -> int:
    raise NotImplementedError


@in_ir(_load("i32"))
def load_int32(address: int) -> int:
    raise NotImplementedError


@in_ir(_ir("%v = load i64, ptr %address.p, align 1", at="address", gives="%v"))
def load_int64(address: int) -> int:
    raise NotImplementedError


@in_ir(_ir("store i64 %value, ptr %address.p, align 1", at="address"))
def store_int64(address: int, value: int) -> None: ...


@in_ir(_ir("%v = load atomic i64, ptr %field.p seq_cst, align 8", at="field", gives="%v"))
def atomic_load(field: Field) -> int:
    raise NotImplementedError


@in_ir(_ir("%v = atomicrmw add ptr %field.p, i64 %value seq_cst", at="field", gives="%v"))
def atomic_add(field: Field, value: int) -> int:
    """Returns what the field held before, as `exchange` does."""
    raise NotImplementedError


@in_ir(_ir("%v = atomicrmw xchg ptr %field.p, i64 %value seq_cst", at="field", gives="%v"))
def exchange(field: Field, value: int) -> int:
    raise NotImplementedError


@in_ir(
    _ir(
        "%pair = cmpxchg ptr %field.p, i64 %old, i64 %new seq_cst seq_cst",
        "%won = extractvalue { i64, i1 } %pair, 1",
        "%v = zext i1 %won to i64",
        at="field",
        gives="%v",
    )
)
def replace_if(field: Field, old: int, new: int) -> bool:
    """Compare and swap. Returns whether the field held `old`."""
    raise NotImplementedError


@in_ir(
    _ir(
        "call void @llvm.memcpy.p0.p0.i64(ptr %target.p, ptr %source.p, i64 %count, i1 false)",
        at="source target",
    )
)
def copy_bytes(target: int, source: int, count: int) -> None: ...


@in_ir(_ir("call void @llvm.prefetch.p0(ptr %address.p, i32 0, i32 2, i32 1)", at="address"))
def fetch_line(address: int) -> None: ...


@in_ir(_ir("call void @llvm.memset.p0.i64(ptr %target.p, i8 0, i64 %count, i1 false)", at="target"))
def clear_bytes(target: int, count: int) -> None: ...


@in_ir(
    _ir(*splat("%v", "i64", "%word", 4), "store <4 x i64> %v, ptr %target.p, align 1", at="target")
)
def fill(target: int, word: int) -> None:
    """Writes SPAN bytes."""


@in_ir(_transpose("i16", SQUARE))
def transpose_16_bits(target: int, target_pitch: int, source: int, source_pitch: int) -> None: ...


@in_ir(_transpose("i32", SQUARE))
def transpose_32_bits(target: int, target_pitch: int, source: int, source_pitch: int) -> None: ...


@in_ir(_transpose("i64", WIDE_SQUARE))
def transpose_64_bits(target: int, target_pitch: int, source: int, source_pitch: int) -> None: ...


@in_ir(_add("float"))
def add_float(target: int, source: int) -> None: ...


@in_ir(_add("double"))
def add_double(target: int, source: int) -> None: ...


@in_ir(_add("<8 x float>"))
def add_floats(target: int, source: int) -> None: ...


@in_ir(_add("<4 x double>"))
def add_doubles(target: int, source: int) -> None: ...
