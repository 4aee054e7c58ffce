"""`opserve doctor` and `opserve source`."""

import re
import shutil
import subprocess
import sys

import llvmlite.binding
import pytest

from opserve.cli.main import main
from opserve_kernels.backends.cuda import gpu
from opserve_kernels.backends.cuda.backend import CudaBackend
from opserve_kernels.backends.cuda.compiler import compile_source
from opserve_kernels.errors import BackendError
from opserve_kernels.ops.registry import Registry
from opserve_kernels.selftest import check_backend
from tests.cuda.programs import OPS
from tests.support.server import OPSERVE, clean_environment
from tests.support.simulated_gpu import SimulatedGpu, simulated_backend

WITHOUT_KERNELS = (
    "attention",
    "mul",
    "mul_grad",
    "matmul",
    "matmul_grad",
    "reshape",
    "reshape_grad",
    "unsqueeze",
    "unsqueeze_grad",
    "cast_grad",
)


@pytest.fixture
def opserve(monkeypatch, capsys):
    def run(words):
        monkeypatch.setattr(sys, "argv", ["opserve", *words.split()])
        return main(), *capsys.readouterr()

    return run


@pytest.fixture
def one_gpu(monkeypatch):
    def plug_in(make):
        monkeypatch.setattr(gpu, "REQUIREMENTS", {"driver": lambda: "simulated"})
        monkeypatch.setattr(gpu, "count_gpus", lambda: 1)
        monkeypatch.setattr(gpu, "Gpu", make)

    return plug_in


@pytest.fixture
def two_ops(monkeypatch):
    registry = Registry([OPS["gelu"], OPS["mul"]])
    monkeypatch.setattr("opserve.cli.doctor.builtin_ops", lambda: registry)


def test_doctor_on_a_machine_with_no_driver(driverless_cupy, opserve, two_ops):
    status, out, err = opserve("doctor")
    assert (status, err) == (0, "")
    assert re.search(rf"CuPy +{driverless_cupy.__version__}\n", out)
    assert re.search(r"driver +missing: no NVIDIA driver was found; install one", out)
    assert re.search(r"llvm +ok: 2 ops agree with numpy", out)
    assert re.search(r"numpy +ok: 2 ops agree with llvm", out)


def test_doctor_without_cupy(opserve, monkeypatch, two_ops):
    monkeypatch.setitem(sys.modules, "cupy", None)
    status, out, _ = opserve("doctor")
    assert status == 0
    assert out.count("CuPy is not installed; install opserve's `gpu` extra") == 1


@pytest.mark.slow
def test_doctor_checks_every_op_on_each_gpu(machine):
    environment = clean_environment(**machine.environment(gpus=2))
    ended = subprocess.run([*OPSERVE, "doctor"], env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert re.search(rf"llvm +ok: {len(OPS)} ops agree with numpy", ended.stdout)
    for device in ("cuda:0", "cuda:1"):
        assert re.search(rf"{device} +Simulated GPU, 1.0 GiB", ended.stdout)
        assert re.search(rf"{device} +ok: {len(OPS)} ops agree with llvm", ended.stdout)


def test_doctor_names_the_op_that_a_gpu_gets_wrong_by_one_bit(opserve, one_gpu, two_ops):
    def flip(source):
        return source.replace("= to_float16(", "= 1 ^ to_float16(")

    one_gpu(lambda index: SimulatedGpu(index, edit_source=flip))
    status, out, _ = opserve("doctor")
    assert status == 1
    assert re.search(r"cuda:0 +FAILED: differs from llvm for gelu in float16\n", out)


def test_doctor_fails_if_a_visible_gpu_cannot_be_used(opserve, one_gpu, two_ops):
    def refuse(index):
        raise BackendError("cuBLAS was not found")

    one_gpu(refuse)
    status, out, _ = opserve("doctor")
    assert status == 1
    assert re.search(r"cuda:0 +cannot run: cuBLAS was not found", out)


def test_the_readiness_check_notices_tf32():
    class WithTenFractionBits(SimulatedGpu):
        def multiply(self, a, b):
            return super().multiply(*((x.view("i4") & -(1 << 13)).view("f4") for x in (a, b)))

    backend = CudaBackend(WithTenFractionBits())
    with pytest.raises(BackendError, match="mul gave a wrong answer"):
        check_backend(backend, OPS)


def test_the_readiness_check_reaches_the_wide_stores():
    backend = simulated_backend(edit_source=lambda s: s.replace("+ w, words.word[w])", "+ w, {})"))
    with pytest.raises(BackendError, match="gelu gave a wrong answer on cuda:0"):
        check_backend(backend, OPS)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("words", ["gelu --dtype float16", "softmax --dtype bf16"])
@pytest.mark.slow
def test_nvcc_compiles_the_source_as_it_is(words, opserve, tmp_path):
    (tmp_path / "kernel.cu").write_text(opserve(f"source {words} --backend cuda")[1])
    built = subprocess.run(["nvcc", "-c", "kernel.cu"], cwd=tmp_path, capture_output=True)
    assert (built.returncode, built.stderr) == (0, b"")


@pytest.mark.parametrize(
    ("backend", "declarations"),
    [
        ("cuda", ["alignas(8) int {};", "alignas(8) float {};", "View<u8> {};"]),
        ("llvm", ["{} = load i32,", "{} = load double,", "{}.address = load ptr"]),
    ],
)
def test_the_source_tells_the_threshold_from_the_scale(opserve, backend, declarations):
    source = opserve(f"source dropout p=0.75 --backend {backend}")[1]
    meanings = [f"threshold = {3 * 2**22}, from p=0.75", "scale = 4.0, from", "the output mask"]
    for meaning, declaration in zip(meanings, declarations, strict=True):
        (name,) = re.findall(rf"(\S+) +{meaning}", source)
        assert declaration.format(name) in source


@pytest.mark.parametrize("name", ["adamw", "rrelu", "layer_norm_grad", "cross_entropy"])
def test_the_source_explains_every_argument_of_every_kernel(opserve, name):
    legend, _, code = opserve(f"source {name}")[1].partition("\n\n")
    launches = dict(re.findall(r"Launch (\w+) with:\n((?://   .*\n?)*)", legend))
    kernels = re.findall(r"struct Arguments {(.*?)};.*?(opserve_kernel\w*)", code, re.DOTALL)
    assert len(kernels) == len(launches) > 0
    for fields, kernel in kernels:
        explained = re.findall(r"//   (\w+)", launches[kernel])
        assert explained == re.findall(r"((?:in|out|totals)\d+);", fields)


def test_several_kernels_come_as_one_numbered_file(opserve):
    pytest.importorskip("cuda.bindings", reason="needs NVRTC")
    ptx = compile_source(opserve("source softmax")[1], "compute_80", "PTX").decode()
    entries = re.findall(r"\.entry (\w+)", ptx)
    assert entries == [f"opserve_kernel_{n}" for n in range(max(2, len(entries)))]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=() if n in ("gelu", "mul", "softmax") else pytest.mark.slow)
        for n in OPS
    ],
)
def test_llvm_parses_every_ops_source_or_it_has_none(name, opserve):
    status, out, err = opserve(f"source {name} --dtype float64 --backend llvm")
    if name in WITHOUT_KERNELS:
        assert (status, out) == (2, "")
        assert re.fullmatch(rf"opserve: {name} has no elementwise kernel in float64: .*\n", err)
    else:
        module = llvmlite.binding.parse_assembly(out)
        module.verify()
        assert any(function.name.startswith("kernel") for function in module.functions)


def test_only_attributes_that_choose_a_formula_change_the_code(opserve):
    def code(words):
        return opserve(f"source {words}")[1].split("\n\n", 1)[1]

    assert code("gelu approximate=true") != code("gelu")
    assert code("dropout p=0.25 seed=3") == code("dropout")
    assert code("one_hot --dtype FP16") != code("one_hot")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("gleu", "did you mean 'gelu'"),
        ("gelu approximate", "NAME=VALUE, got 'approximate'"),
        ("gelu exact=true", "unknown attribute 'exact'"),
        ("dropout p=2", "dropout: p: expected"),
        ("adamw --dtype float16", "expected the dtype float32 or float64"),
        ("gelu --backend numpy", "invalid choice"),
    ],
)
def test_a_wrong_source_command_gets_one_line(words, message, opserve):
    status, out, err = opserve(f"source {words}")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
