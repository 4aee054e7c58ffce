"""Each way in which the CPU back ends cut up a matrix product."""

import hashlib
import platform
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
from threadpoolctl import threadpool_info

from opserve_kernels import run
from opserve_kernels.dtypes import FLOATS, NUMPY_DTYPES
from tests.backends.support import StepByStep
from tests.graphs import support as graphs
from tests.ops.accuracy import assert_same_bits
from tests.support.server import ROOT

SIDES = {
    "one tile": (3, 5, 7),
    "a grid of tiles": (401, 259, 275),
    "a row by a large matrix": (1, 701, 2653),
    "a row by a matrix of whole vectors": (1, 512, 256),
    "a large matrix by a column": (653, 701, 1),
    "a few rows by a large matrix": (5, 653, 701),
    "a large matrix by a few columns": (701, 653, 19),
    "rows of whole vectors": (23, 300, 160),
    "rows a multiple of 4 KiB apart": (13, 2048, 259),
    "many chains": (2, 20_003, 3),
    "an outer product": (131, 1, 67),
    "one element": (1, 1, 1),
}


@pytest.mark.parametrize(("backend", "threads"), [("llvm", 1), ("llvm", 3), ("numpy", 2)])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("sides", SIDES.values(), ids=SIDES)
def test_products_of_small_integers_are_exact(sides, dtype, backend, threads):
    m, k, n = sides
    random = np.random.default_rng(0)
    x, y, g = (random.integers(-2, 3, shape) * 1.0 for shape in ((m, k), (k, n), (m, n)))
    given = {"x": x, "y": y, "out_grad": g}
    given = {name: array.astype(NUMPY_DTYPES[dtype]) for name, array in given.items()}
    got = run("mul_grad", given, backend=backend, threads=threads)
    got |= run("mul", {"x": given["x"], "y": given["y"]}, backend=backend, threads=threads)
    for name, expected in {"out": x @ y, "x_grad": g @ y.T, "y_grad": x.T @ g}.items():
        assert np.array_equal(got[name], expected.astype(NUMPY_DTYPES[dtype])), name


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rows", [1, 2])
def test_a_few_strided_rows_by_a_transposed_matrix(rows, dtype):
    random = np.random.default_rng(0)
    steps, y = (random.integers(-2, 3, s).astype(dtype) for s in ((rows, 64, 10), (32, 64)))
    inputs = {"steps": steps, "columns": steps[..., -1].T.copy(), "y": y}
    nodes = [
        graphs.node("slice", "steps", "last", axes=[2], starts=[9], ends=[10]),
        graphs.node("reshape", "last", "sliced", shape=[rows, 64]),
        graphs.node("matmul", "sliced y", "a", transpose_y=True),
        graphs.node("matmul", "columns y", "b", transpose_x=True, transpose_y=True),
    ]
    for got in graphs.run_graph(graphs.backend("llvm"), nodes, inputs, ["a", "b"]).values():
        assert np.array_equal(got, steps[..., -1].astype(float) @ y.T.astype(float))


def test_a_repeated_element_as_a_row_reads_nothing_beyond_it():
    w = np.random.default_rng(0).integers(-2, 3, (64, 256)).astype("f4")
    inputs = {"x": np.ones((1, 64), "f4"), "w": w, "one": np.ones((1, 1), "f4")}
    inputs["eye"] = np.eye(256, dtype="f4")
    nodes = [
        graphs.node("matmul", "x w", "y"),
        graphs.node("sum", "y", "total"),
        graphs.node("scale", "one", "scaled"),
        graphs.node("expand", "scaled", "row", shape=[1, 256]),
        graphs.node("matmul", "row eye", "ones", transpose_y=True),
    ]
    got = graphs.run_graph(graphs.backend("llvm"), nodes, inputs, ["x@GRAD", "ones"], "total")
    assert np.array_equal(got["x@GRAD"][0], w.sum(1))
    assert np.array_equal(got["ones"], np.ones((1, 256)))


@pytest.mark.parametrize("rows", [1, 9])
def test_terms_are_added_by_fma_in_chains_of_256(rows):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(rows, 600)), random.normal(size=(600, 70))
    got = run("mul", {"x": x, "y": y}, backend="llvm")["out"]
    for column in (0, 69):
        total = 0.0
        for first in range(0, 600, 256):
            chain = 0.0
            for a, b in zip(x[-1, first:][:256], y[first:, column][:256], strict=True):
                chain = float(Fraction(a) * Fraction(b) + Fraction(chain))
            total += chain
        assert got[-1, column] == total


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 100))]
)
def test_a_convolution_reads_its_windows_as_if_they_had_been_copied(seed):
    random = np.random.default_rng(seed)
    groups, channels, filters = (int(random.choice(c)) for c in ([1, 2], [1, 3, 70], [1, 5, 40]))
    window, stride, dilation, padding = (random.integers(1, n, 2).tolist() for n in (5, 4, 3, 3))
    x = (2, groups * channels, *random.integers(7, 45, 2))
    dtype = random.choice(["float32", "float32", "float64", "float16"])
    shapes = {"x": x, "w": (groups * filters, channels, *window)}
    inputs = {name: random.normal(size=shape).astype(dtype) for name, shape in shapes.items()}
    given = {"strides": stride, "dilations": dilation, "paddings": padding, "groups": groups}
    nodes = [graphs.node("conv2d", "x w", "y", **given)]
    program, attrs = graphs.checked(nodes, inputs, ["y", "w@GRAD"][: 1 + seed % 2], "y")
    got, expected = (
        graphs.run_program(backend, program, attrs, inputs)
        for backend in (graphs.backend("llvm", 3), StepByStep(1))
    )
    assert_same_bits(got, expected)


def product_with_packed_weight(x, w):
    inputs = {"x": x, "w": w}
    program, attrs = graphs.checked([graphs.node("matmul", "x w", "y")], inputs, ["y"])
    return graphs.run_packed(graphs.backend("llvm"), program, attrs, inputs)["y"]


def digest_of_results():
    random, digest = np.random.default_rng(0), hashlib.sha256()
    for dtype in ("float32", "bfloat16", "float64"):
        x, y = (random.normal(size=s).astype(dtype) for s in ((2, 21, 3, 300), (300, 83)))
        calls = {
            "matmul_grad": {"x": x, "y": y, "out_grad": np.array(x[..., :83])},
            "attention": dict.fromkeys(["query", "key", "value"], x),
            "attention_grad": dict.fromkeys(["query", "key", "value", "out_grad"], x),
            "layer_norm": {"x": x},
        }
        for op, inputs in [*calls.items(), ("matmul", {"x": x[0, 0], "y": y})]:
            digest.update(b"".join(a.tobytes() for a in run(op, inputs, backend="llvm").values()))
        digest.update(product_with_packed_weight(x, y).tobytes())
    return digest.hexdigest()


ON_ANOTHER_CPU = """
import sys
from opserve_kernels.backends.llvm import jit, microkernel
jit.host_features()
jit.host_features, jit.host_cpu = (lambda: "+avx2,+fma,+f16c"), (lambda: "haswell")
jit.host_registers = lambda: microkernel.Registers(*map(int, sys.argv[1:]))
from opserve_kernels.backends.llvm import product_tiles
assert product_tiles.host_registers is jit.host_registers
from tests.backends.test_cpu_products import digest_of_results
print(digest_of_results())
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it compiles for an older x86")
@pytest.mark.parametrize(
    "registers", [(16, 32), (32, 16), (64, 32)], ids=["NEON", "AVX2", "AVX-512"]
)
def test_the_vector_width_changes_no_bit(registers):
    """Each CPU's register tile, in code that any x86 with the llvm back end can run."""
    command = [sys.executable, "-c", ON_ANOTHER_CPU, *map(str, registers)]
    assert subprocess.check_output(command, text=True, cwd=ROOT).strip() == digest_of_results()


@pytest.mark.parametrize("backend", ["llvm", "numpy"])
def test_the_programs_own_blas_threads_are_left_as_they_were(backend):
    before, ones = threadpool_info(), np.ones((600, 600))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: run("mul", {"x": ones, "y": ones}, backend=backend), range(8)))
    assert threadpool_info() == before


def test_numpy_widens_a_long_inner_axis_in_parts():
    x = np.zeros((1, 4_000_000), "f2")
    x[0, ::4000] = 1
    given = {"x": x, "y": x}
    tracemalloc.start()
    try:
        out = run("matmul", given, {"transpose_y": True}, backend="numpy")["out"]
        assert tracemalloc.get_traced_memory()[1] < x.nbytes
    finally:
        tracemalloc.stop()
    assert out.item() == 1000
