"""Every special path of the kernels, crossed with every view, size and dtype. See `paths/`.

PATH_CASES sets the number of products in the main run. The other families get an eighth as many.
"""

import json
import os
import platform
import subprocess
import sys

import pytest

from opserve_kernels.backends.llvm.jit import host_registers
from tests.support.programs import require
from tests.support.server import ROOT

PRODUCTS = int(os.environ.get("PATH_CASES", 1200))
MAIN = "from tests.backends.paths.__main__ import main; main()"

# Each takes a precondition from a path: its module, the text to replace, and the family to show it.
PLANTED = {
    "a turned product takes any left operand": (
        "backends.llvm.product_tiles", " and has_plain_rows and", " and", "product",
    ),
    "a product streams a last panel that is not whole": (
        "backends.llvm.product_tiles", "columns - columns % WIDEST_PANEL", "columns", "product",
    ),
    "a product streams beside a left operand that has no strides": (
        "backends.llvm.product_tiles", "has_strides and rows <=", "rows <=", "product",
    ),
    "attention takes regrouped weights for its rows": (
        "compiler.block", " and x.size == math.prod(self._shape)", "", "attention",
    ),
    "rows are written over a table that is still to be read": (
        "compiler.updates", "{*still_needed, *others}", "still_needed", "write_rows",
    ),
    "spare rows are skipped in a value that is read across its rows": (
        "compiler.live", " and halves[1] == ((live.room, width),)", "", "spare_rows",
    ),
    "a result with gaps is not cleared": (
        "compiler.fuse", "step.reads) < out.size", "step.reads) < 0", "assemble",
    ),
}  # fmt: skip
PLANT = """
import importlib.machinery
load = importlib.machinery.SourceFileLoader.get_code
def get_code(loader, name):
    if name != "opserve_kernels.{}":
        return load(loader, name)
    source = loader.get_source(name)
    assert source.count({old!r}) == 1
    return compile(source.replace({old!r}, {new!r}), loader.path, "exec")
importlib.machinery.SourceFileLoader.get_code = get_code
"""


def run_cases(*arguments, first=""):
    command = [sys.executable, "-c", first + MAIN, *map(str, arguments)]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def paths_of(*arguments):
    """Whether each path was reached, by cases that must all pass."""
    ended = run_cases(*arguments)
    last = ended.stdout.splitlines()[-1:]
    assert ended.returncode == 0, f"the family and the seed: {last}\n{ended.stderr[:4000]}"
    return json.loads(*last)


def assert_reached(paths, but=()):
    assert len(paths) > 100
    missed = [path for path, is_it in paths.items() if not (is_it or path.startswith(but))]
    assert not missed, "add cases that reach these:\n" + "\n".join(missed)


def of_other_cpus(vector_bytes, vectors):
    """Only 32 registers give the tile that fetches ahead, and only narrow panels are many."""
    copies_plainly = "_stage: a.item == left.step is True"
    return ("_prefetches:",) * (vectors < 32) + (copies_plainly,) * (vector_bytes == 64)


def test_a_few_cases_of_each_family():
    assert paths_of(12, "--products", 300) == {}


@pytest.mark.slow
@pytest.mark.timeout(0 if "PATH_CASES" in os.environ else 600)
def test_llvm_takes_every_path_to_the_right_answer():
    paths = paths_of(PRODUCTS // 8, "--products", PRODUCTS, "--reach")
    # The cases are finite. `test_attend.py` has the hidden values that are not.
    elsewhere = ("_is_spoilt: load_int32", "run_attend: _is_spoilt", "run_attend: row < spoilt")
    elsewhere += ("run_attend: stop > row + 1 and",)
    # Only `cuda` joins passes, as `tests/cuda/test_joining.py` tries.
    joined = ("readers =", "unshared =", "for member", "heirs |= overwritten(", "return heirs")
    elsewhere += tuple(f"overwritten: {line}" for line in joined)
    assert_reached(paths, but=elsewhere + of_other_cpus(*host_registers()))
    assert paths["_turn_columns: panels.are_turned is True"]


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it compiles for an older x86")
@pytest.mark.parametrize(
    "registers", [(16, 32), (32, 16), (64, 32)], ids=["NEON", "AVX2", "AVX-512"]
)
def test_each_cpus_tiles_take_every_path_of_a_product(registers):
    if registers == host_registers():
        pytest.skip("the main run has these")
    families = "--family=product", "--family=attention", "--family=attend"
    paths = paths_of(60, "--products", PRODUCTS, *families, "--registers", *registers, "--reach")
    own = ("a product ", "_prefetches", "_sweep_panel", "_turn_columns", "add_terms")
    own += ("_stage", "_stream_columns")
    own += ("_turn:", "_aim_ahead", "_add_in_place", "add_over_keys", "multiply_by_rows")
    paths = {path: is_it for path, is_it in paths.items() if path.startswith(own)}
    assert_reached(paths, but=of_other_cpus(*registers))


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it compiles for an older x86")
@pytest.mark.parametrize("registers", [(16, 32), (32, 16)], ids=["NEON", "AVX2"])
def test_narrow_products_have_the_defined_bits_with_other_cpus_tiles(registers):
    assert paths_of(100, "--family=narrow", "--registers", *registers) == {}


@pytest.mark.slow
def test_numpy_takes_every_path_to_the_right_answer():
    # `tests/graphs/test_write_rows.py` has the run that ends because it may not commit.
    paths = paths_of(40, "--backend", "numpy", "--reach")
    # `tests/onnx/test_awkward_values.py` has the guard that only ONNX's attention asks for.
    assert_reached(paths, but=("NumpyExecutable.run: return", "_attend: out[own] = np.where("))


@pytest.mark.slow
def test_cuda_takes_every_path_to_the_right_answer():
    """The simulated GPU guards its own memory. Its kernels are slow to build, so few differ."""
    require("g++")
    families = ("product", "elementwise", "reduction", "gather", "scatter", "top_k", "assemble")
    families += ("write_rows", "attend")
    paths = paths_of(
        *(25, "--products", 100, "--backend", "simulated", "--reach", "--most-elements", 4000),
        *(f"--family={family}" for family in families),
        *("--dtypes", "float32", "uint8", "int64"),
    )
    # These refuse sizes past 2³¹, which `tests/cuda/test_products.py` tries.
    refusals = ("_gemms: raise", "product_commands: raise", "product_commands: sizes =")
    # `tests/cuda/test_joining.py` has joined launches, and `test_warm_runs.py` a second run.
    joined = ("chain_launch", "together_launch", "word_count", "MemoryMap.add_members")
    assert_reached(paths, but=(*refusals, *joined, "Arguments.read: return"))


@pytest.mark.slow
@pytest.mark.parametrize(("module", "old", "new", "family"), PLANTED.values(), ids=PLANTED)
def test_a_missing_precondition_is_caught(module, old, new, family):
    plant = PLANT.format(module, old=old, new=new)
    ended = run_cases(150, "--products", PRODUCTS, "--family", family, first=plant)
    assert ended.stdout.splitlines()[-1].startswith(f"{family} ")
    assert "Segmentation fault" in ended.stderr or ", and not " in ended.stderr, ended.stderr
