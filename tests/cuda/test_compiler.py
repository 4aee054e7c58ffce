"""NVRTC, which needs no GPU: what the kernels compile to, and the cache on disk."""

import itertools
import os
import re
from functools import partial
from typing import get_args

import pytest

from opserve_kernels import BackendError
from opserve_kernels.backends.cuda import compiler
from opserve_kernels.backends.cuda.arguments import MemoryMap
from opserve_kernels.backends.cuda.launches import chain_launch, together_launch
from opserve_kernels.backends.cuda.render import (
    ENTRY_POINT,
    AttendKernel,
    IndexKernel,
    map_shape,
    render,
)
from opserve_kernels.compiler.tasks import Tiled
from opserve_kernels.dtypes import FLOATS, INDICES, MASKS
from opserve_kernels.ir.attending import Gives
from opserve_kernels.ir.formula.kernel import trace
from tests.cuda.kernels import KERNELS
from tests.cuda.test_joining import row_job, update_job

pytest.importorskip("cuda.bindings", reason="needs NVRTC")

SAMPLE = {
    ("gelu-float16", "sm_90"),
    ("gelu_grad-bfloat16", "sm_80"),
    ("dropout-float32", "sm_90"),
    ("pow-float64", "sm_80"),
    ("adamw-float32", "sm_90"),
    ("max-float32", "sm_80"),
    ("sum-axis1-int32", "sm_90"),
    ("gelu-bfloat16", "sm_75"),  # which has no instruction that rounds to bfloat16
}
# The source is the same for both architectures, so the kernels take turns.
MATRIX = [
    pytest.param(*case, marks=() if case in SAMPLE else pytest.mark.slow)
    for case in sorted({*zip(KERNELS, itertools.cycle(["sm_80", "sm_90"])), *SAMPLE})
]
INDEX_KERNELS = [
    IndexKernel("top_k"),
    *(IndexKernel("scatter", *pair) for pair in zip(["float32", "float64"], INDICES, strict=True)),
    *(IndexKernel("gather", *pair) for pair in zip(["uint8", "int64"], INDICES, strict=True)),
    IndexKernel("write_rows", "float16", "int32"),
]
TINY = f'extern "C" __global__ void {ENTRY_POINT}(int* out) {{ *out = 1; }}'


@pytest.fixture
def clean_ptx(monkeypatch):
    """Compiles down to machine code, where a spilled register is an error, and checks the PTX."""
    flags = ("--warn-on-spills", "--warn-on-local-memory-usage", "--warning-as-error")
    strict = (f"--ptxas-options={flag}" for flag in flags)
    monkeypatch.setattr(compiler, "OPTIONS", (*compiler.OPTIONS, *strict))

    def compile_and_check(source, architecture):
        ptx = compiler.compile_source(source, architecture, "PTX").decode()
        assert f".target {architecture}" in ptx
        assert f".entry {ENTRY_POINT}(" in ptx
        assert not re.findall(r"\S*\.(?:local|ftz|approx)\S*", ptx)
        # Without a rounding mode, the assembler may contract these into an fma.
        assert not re.findall(r"\b(?:add|sub|mul)\.f(?:32|64)", ptx)
        return ptx

    return compile_and_check


@pytest.mark.slow
@pytest.mark.parametrize(("gives", "dtype"), [*zip(get_args(Gives), itertools.cycle(FLOATS))])
def test_attention_compiles_and_stays_in_registers(gives, dtype, clean_ptx):
    ptx = clean_ptx(render(AttendKernel(gives, dtype, True)), "sm_90")
    assert "shfl.sync.idx" in ptx
    assert wide_accesses(ptx, "ld")


def wide_accesses(ptx, kind):
    return len(re.findall(rf"{kind}\.global\S*\.(?:v4\.[a-z]32|v2\.[a-z]64)", ptx))


@pytest.mark.sampled(4)
@pytest.mark.parametrize(("name", "architecture"), MATRIX)
@pytest.mark.slow
def test_maps_compile_to_wide_accesses_and_row_totals_to_shuffles(name, architecture, clean_ptx):
    body = trace(KERNELS[name])
    ptx = clean_ptx(render(body), architecture)
    entry = ptx[ptx.index(".entry") :]
    assert ("shfl.sync.down" in entry) == any(each.along_rows for each in body.reductions)
    if not body.reductions:
        used = [body.operands[i.immediate] for i in body.instructions if i.primitive == "operand"]
        read = [operand.dtype for operand in used if operand.kind == "tensor"]
        for kind, dtypes in {"ld": read, "st": body.result_dtypes}.items():
            arrays = sum(dtype not in MASKS for dtype in dtypes)
            assert wide_accesses(entry, kind) >= map_shape(body).packs * arrays


@pytest.mark.parametrize("kernel", INDEX_KERNELS, ids="-".join)
def test_index_kernels_compile_with_no_atomics(kernel, clean_ptx):
    assert not re.findall(r"\b(?:atom|red)\.", clean_ptx(render(kernel), "sm_90"))


def test_the_checks_notice_flushing_and_local_memory(clean_ptx, monkeypatch):
    indexed = TINY.replace(
        "*out = 1;", "int a[99]; for (int i = 0; i < 99; ++i) a[i] = out[i]; *out = a[out[99]];"
    )
    with pytest.raises((BackendError, AssertionError), match=r"(?i)local memory|st\.local"):
        clean_ptx(indexed, "sm_90")
    monkeypatch.setattr(compiler, "OPTIONS", ("--ftz=true",))
    with pytest.raises(AssertionError, match="ftz"):
        clean_ptx(render(trace(KERNELS["gelu-float32"])), "sm_90")


def test_a_gpu_gets_the_newest_architecture_that_it_can_run():
    assert compiler.architecture_for(9, 0) == "sm_90"
    assert compiler.architecture_for(8, 6) == "sm_86"
    assert compiler.architecture_for(9, 5) == "sm_90"
    with pytest.raises(BackendError, match=r"compute capability 3\.7; the `gpu` extra"):
        compiler.architecture_for(3, 7)
    with pytest.raises(BackendError, match=r"compute capability 99\.0; try the newest"):
        compiler.architecture_for(99, 0)


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """The sources that reach NVRTC, with the cache in `tmp_path`."""
    sources, real = [], compiler.compile_source
    monkeypatch.setenv("OPSERVE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "compile_source", lambda *a: sources.append(a[0]) or real(*a))
    return sources


def test_the_cache_is_reused_only_for_the_same_source_gpu_and_compiler(compiled, monkeypatch):
    cubin = compiler.cached_cubin(TINY, "sm_90")
    assert cubin.startswith(b"\x7fELF")
    assert compiler.cached_cubin(TINY, "sm_90") == cubin
    assert len(compiled) == 1
    assert compiler.cached_cubin(TINY, "sm_80") != cubin
    assert compiler.cached_cubin(TINY.replace("= 1", "= 2"), "sm_90") != cubin
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: "99.0")
    compiler.cached_cubin(TINY, "sm_90")
    assert len(compiled) == 4


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:99] + b[98:-1]])
def test_a_damaged_file_is_replaced(damage, compiled, tmp_path):
    cubin = compiler.cached_cubin(TINY, "sm_90")
    (file,) = tmp_path.rglob("*.kernel")
    file.write_bytes(damage(file.read_bytes()))
    assert [compiler.cached_cubin(TINY, "sm_90") for _ in range(2)] == [cubin, cubin]
    assert len(compiled) == 2


@pytest.mark.parametrize("other_user", ["owns it", "may write it"])
def test_the_cache_is_private_and_another_users_file_is_not_run(
    compiled, tmp_path, monkeypatch, other_user
):
    compiler.cached_cubin(TINY, "sm_90")
    (file,) = tmp_path.rglob("*.kernel")
    assert [path.stat().st_mode & 0o77 for path in (file, file.parent)] == [0, 0]
    if other_user == "owns it":
        monkeypatch.setattr(os, "geteuid", lambda: file.stat().st_uid + 1)
    else:
        file.chmod(0o666)
    compiler.cached_cubin(TINY, "sm_90")
    assert len(compiled) == 2


def test_a_cache_that_cannot_be_written_costs_only_time(compiled, tmp_path):
    (tmp_path / "cuda").write_text("a file, which stops even root from making the folder")
    assert all(compiler.cached_cubin(TINY, "sm_90").startswith(b"\x7fELF") for _ in range(2))
    assert len(compiled) == 2


@pytest.mark.parametrize("limit", ["CACHED_FILES", "CACHED_BYTES"])
def test_the_cache_keeps_only_its_newest_files(compiled, tmp_path, monkeypatch, limit):
    size = len(compiler.compile_source(TINY, "sm_90", "CUBIN"))
    compiled.clear()
    monkeypatch.setattr(compiler, limit, 2 if limit == "CACHED_FILES" else 5 * size // 2)
    (tmp_path / "mine.kernel").write_text("not the cache's")
    sources = [TINY.replace("= 1", f"= {number}") for number in range(4)]
    for source in sources:
        compiler.cached_cubin(source, "sm_90")
        for file in (tmp_path / "cuda").iterdir():
            os.utime(file, (0, file.stat().st_mtime - 10))
    assert len(list((tmp_path / "cuda").iterdir())) == 2
    assert (tmp_path / "mine.kernel").exists()
    for source in sources[2:]:
        compiler.cached_cubin(source, "sm_90")
    assert compiled == sources


def test_the_cache_folder_follows_xdg(monkeypatch):
    monkeypatch.delenv("OPSERVE_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", "/somewhere")
    assert str(compiler.cache_folder()) == "/somewhere/opserve"


@pytest.mark.parametrize(
    "job",
    [
        pytest.param(lambda: row_job("layer_norm", (3, 8)), id="a norm"),
        pytest.param(lambda: update_job([5, 6]), id="an optimiser", marks=pytest.mark.slow),
    ],
)
def test_joined_passes_compile_and_stay_in_registers(job, clean_ptx):
    plan = job().program.plan(tiled=False, joined=True)
    for task in plan.tasks:
        launch = chain_launch if isinstance(task, Tiled) else partial(together_launch, max_blocks=9)
        clean_ptx(render(launch(task, MemoryMap(plan)).kernel), "sm_90")
