"""The machine's peak of float32 fused multiply-adds, from a loop that does nothing else."""

import ctypes
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from opserve_kernels.backends.llvm.jit import MachineCode, host_registers

CHAINS = 12  # independent sums, enough to hide an fma's latency
TURNS = 20_000_000


@functools.cache
def _loop() -> tuple[MachineCode, Callable[[int, float], float], int]:
    """Its code, its function, and the operations in a turn."""
    lanes = host_registers().vector_bytes // 4
    vector, chains = f"<{lanes} x float>", range(CHAINS)
    fma = f"call {vector} @llvm.fma.v{lanes}f32({vector} %x, {vector} %x, {vector}"
    lines = [
        "define float @spin(i64 %turns, float %factor) {",
        "entry:",
        f"%one = insertelement {vector} poison, float %factor, i32 0",
        f"%x = shufflevector {vector} %one, {vector} poison, <{lanes} x i32> zeroinitializer",
        "br label %loop",
        "loop:",
        "%turn = phi i64 [0, %entry], [%next, %loop]",
        *(f"%o{n} = phi {vector} [splat (float {n}.0), %entry], [%new{n}, %loop]" for n in chains),
        *(f"%new{n} = {fma} %o{n})" for n in chains),
        "%next = add i64 %turn, 1",
        "%more = icmp ne i64 %next, %turns",
        "br i1 %more, label %loop, label %end",
        "end:",
        f"%sum0 = fadd {vector} %x, %x",
        *(f"%sum{n + 1} = fadd {vector} %sum{n}, %new{n}" for n in chains),
        f"%all = call float @llvm.vector.reduce.fadd.v{lanes}f32(float 0.0, {vector} %sum{CHAINS})",
        "ret float %all",
        "}",
    ]
    code = MachineCode("\n".join(lines))
    kind = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_int64, ctypes.c_float)
    return code, kind(code.address("spin")), 2 * lanes * CHAINS


def seconds_per_flop(threads: int) -> float:
    _, spin, flops = _loop()
    with ThreadPoolExecutor(threads) as pool:
        started = time.perf_counter()
        list(pool.map(spin, [TURNS] * threads, [0.5] * threads))
        return (time.perf_counter() - started) / (threads * TURNS * flops)
