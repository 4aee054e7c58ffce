"""A large 16-bit matrix times a vector. Reading the matrix takes all the time, so these loops read
it once, as it is stored, several rows abreast. BLAS would need it widened first."""

import ctypes
import functools

import numpy as np

from opserve_kernels.backends import blas
from opserve_kernels.backends.llvm import bfloat16
from opserve_kernels.backends.llvm.jit import Compiled
from opserve_kernels.backends.llvm.vectors import TYPES, splat
from opserve_kernels.dtypes import DTYPE_NAMES, HostArray, address_of

ROWS, COLUMNS = 4, 16  # in one turn of the inner loop
LEAST_SIDE = 256  # so that the edges, which NumPy does, are a small share
_WIDE = f"<{COLUMNS} x float>"
_LOOP = ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * 6)


def _load_row(row: int, dtype: str) -> list[str]:
    """Makes %m{row} from the matrix's row %r + row, at column %c."""
    name, stored = f"%m{row}", f"<{COLUMNS} x {TYPES[dtype]}>"
    lines = [
        f"{name}.index = add i64 %start{row}, %c",
        f"{name}.at = getelementptr i16, ptr %matrix, i64 {name}.index",
        f"{name}.raw = load {stored}, ptr {name}.at, align 1",
    ]
    if dtype == "float16":
        return [*lines, f"{name} = fpext {stored} {name}.raw to {_WIDE}"]
    return lines + bfloat16.widening(COLUMNS).format(f"{name}.raw", v=name).splitlines()


def _fma(*arguments: str) -> str:
    typed = ", ".join(f"{_WIDE} {argument}" for argument in arguments)
    return f"call {_WIDE} @llvm.fma.v{COLUMNS}f32({typed})"


def _render(dtype: str, by_rows: bool) -> str:
    """%across has an element for each column, and %down one for each row. With `by_rows` the first
    is the vector and the second the result; without, the result is added to the first."""
    before, phis, after = [], [], []
    inner = [
        "%across.at = getelementptr float, ptr %across, i64 %c",
        f"%sum0 = load {_WIDE}, ptr %across.at, align 1",
    ]
    for row in range(ROWS):
        before += [
            f"%r{row} = add i64 %r, {row}",
            f"%start{row} = mul i64 %r{row}, %stride",
            f"%down{row} = getelementptr float, ptr %down, i64 %r{row}",
        ]
        inner += _load_row(row, dtype)
        if by_rows:
            phis.append(f"%old{row} = phi {_WIDE} [zeroinitializer, %outer], [%new{row}, %inner]")
            inner.append(f"%new{row} = {_fma(f'%m{row}', '%sum0', f'%old{row}')}")
            after += [
                f"%dot{row} = call reassoc float "
                f"@llvm.vector.reduce.fadd.v{COLUMNS}f32(float 0.0, {_WIDE} %new{row})",
                f"store float %dot{row}, ptr %down{row}",
            ]
        else:
            before.append(f"%factor{row} = load float, ptr %down{row}")
            before += splat(f"%factors{row}", "float", f"%factor{row}", COLUMNS)
            inner.append(f"%sum{row + 1} = {_fma(f'%m{row}', f'%factors{row}', f'%sum{row}')}")
    if not by_rows:
        inner.append(f"store {_WIDE} %sum{ROWS}, ptr %across.at, align 1")
    newline = "\n  "
    return f"""\
define void @loop(ptr %matrix, ptr %across, ptr %down, i64 %rows, i64 %columns, i64 %stride) {{
entry:
  br label %outer
outer:
  %r = phi i64 [0, %entry], [%r.next, %advance]
  {newline.join(before)}
  br label %inner
inner:
  %c = phi i64 [0, %outer], [%c.next, %inner]
  {newline.join(phis + inner)}
  %c.next = add i64 %c, {COLUMNS}
  %more.columns = icmp ult i64 %c.next, %columns
  br i1 %more.columns, label %inner, label %advance
advance:
  {newline.join(after)}
  %r.next = add i64 %r, {ROWS}
  %more.rows = icmp ult i64 %r.next, %rows
  br i1 %more.rows, label %outer, label %done
done:
  ret void
}}
"""


@functools.cache
def _compile(dtype: str, by_rows: bool) -> Compiled:
    return Compiled(_render(dtype, by_rows), "loop")


def multiply(matrix: HostArray, vector: HostArray, threads: int, *, by_rows: bool) -> HostArray:
    """matrix·vector, or matrixᵀ·vector without `by_rows`. The matrix is row-major, with sides of
    at least LEAST_SIDE. The vector and the result are float32."""
    compiled = _compile(DTYPE_NAMES[matrix.dtype], by_rows)
    loop = _LOOP(compiled.address)
    height, width = matrix.shape
    rows, columns = height - height % ROWS, width - width % COLUMNS
    shares = blas.parts(rows, blas.useful_threads(threads, rows, columns, 1))
    sums = np.zeros((1, height) if by_rows else (len(shares), width), np.float32)

    def work(number: int) -> None:
        first, end, _ = shares[number].indices(rows)
        across, down = (vector, sums[0]) if by_rows else (sums[number], vector)
        addresses = map(address_of, (matrix[first:], across, down[first:]))
        loop(*addresses, end - first, columns, width)

    blas.share_out(range(len(shares)), work)
    with np.errstate(all="ignore"):
        out: HostArray = sums.sum(axis=0)
        for down, across in (np.s_[rows:, :], np.s_[:rows, columns:]):
            if (edge := matrix[down, across].astype(np.float32)).size:
                if by_rows:
                    out[down] += edge @ vector[across]
                else:
                    out[across] += vector[down] @ edge
    return out
