import io
import itertools
import json
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import hypothesis
import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest
import safetensors.numpy
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from opserve.cli import files, inline, remote
from opserve.cli.main import COMMANDS
from opserve_client.wire import lists
from opserve_client.wire.message import FLOATS, Memory
from tests.support.catalog import OPS, SOME_NOW
from tests.support.server import OPSERVE, clean_environment

X = np.float32([[-1, 0, 2], [0.5, -3, 1]])
GELU = X * special.ndtr(X.astype(float))

WRITERS = {
    "in.npy": lambda path: np.save(path, X),
    "fortran, big-endian=1.npy": lambda path: np.save(path, np.asfortranarray(X, ">f4")),
    "named.npz": lambda path: np.savez(path, x=X, other=X[0]),
    "only.npz": lambda path: np.savez_compressed(path, X),
    "in.safetensors": lambda path: safetensors.numpy.save_file({"X": X, "w": X[0]}, path),
    "IN.PARQUET": lambda path: pl.DataFrame({"id": ["a", "b"], "x": X}).write_parquet(path),
    "in.arrow": lambda path: pl.DataFrame({"x": X}).write_ipc(path, compression="zstd"),
    "stream.arrow": lambda path: pl.DataFrame({"x": X}).write_ipc_stream(path),
    "in.feather": lambda path: pd.DataFrame({"v": list(X)}).to_feather(path, chunksize=1),
    "index.parquet": lambda path: pd.DataFrame({"v": list(X)}, ["a", "b"]).to_parquet(path),
}
READERS = {
    ".npy": np.load,
    ".npz": lambda path: np.load(path)["out"],
    ".safetensors": lambda path: safetensors.numpy.load_file(path)["out"],
    ".parquet": lambda path: pl.read_parquet(path)["out"].to_numpy(),
    ".arrow": lambda path: pl.read_ipc(path)["out"].to_numpy(),
    ".arrows": lambda path: pl.read_ipc_stream(path)["out"].to_numpy(),
    ".feather": lambda path: np.stack(pd.read_feather(path)["out"]),
}


def listing():
    return sorted(path.name for path in Path().iterdir())


@pytest.mark.parametrize("name", WRITERS)
def test_reads_what_each_library_writes(opserve, name):
    WRITERS[name](name)
    assert opserve.succeeds(f"run gelu x={shlex.quote(name)} -o out.npy") == ""
    assert np.load("out.npy").dtype == np.float32
    assert_allclose(np.load("out.npy"), GELU, rtol=2e-6)


@pytest.mark.parametrize("suffix", files.FORMATS)
def test_each_library_reads_what_is_written(opserve, suffix):
    opserve.succeeds(f"run gelu x={X.tolist()} -o out{suffix}")
    assert_allclose(READERS[suffix](f"out{suffix}"), GELU, rtol=2e-6)
    assert listing() == [f"out{suffix}"]


@pytest.mark.parametrize("suffix", files.FORMATS)
@pytest.mark.parametrize("shape", [(), (0,), (0, 2), (2, 0), (3,), (2, 1, 3)], ids=str)
def test_any_shape_and_dtype_goes_through_a_file_and_back(opserve, suffix, shape):
    if (suffix, shape) == (".parquet", (2, 0)):
        assert "no rows of size 0" in opserve.refuses("run scale x=[[],[]] -o x.parquet")
        return
    for dtype in FLOATS:
        x = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
        files.write(Path(f"x{suffix}"), {"x": x}, {})
        opserve.succeeds(f"run scale x=x{suffix} --dtype {dtype} -o out.safetensors")
        assert_array_equal(safetensors.numpy.load_file("out.safetensors")["out"], x, strict=True)


def test_outputs_that_are_not_rows_use_the_whole_layout(opserve):
    opserve.succeeds("run mul_grad x=[[1,2]] y=[[3],[4]] out_grad=[[1]] -o grads.parquet")
    assert pyarrow.parquet.read_table("grads.parquet").num_rows == 1
    out = opserve.succeeds("run mul x=grads.parquet:x_grad y=grads.parquet:y_grad")
    assert out == "out: float32 [1, 1]\n[[11.0]]\n"


@pytest.mark.parametrize("stored", ["V2", "uint16", "int16"])
def test_bfloat16_bits_are_read_only_when_told(opserve, stored):
    np.save("bits.npy", X.astype(ml_dtypes.bfloat16).view(stored))
    assert "add --dtype bfloat16" in opserve.refuses("run scale x=bits.npy")
    out = opserve.succeeds("run scale x=bits.npy scale=2 --dtype bf16")
    assert out == "out: bfloat16 [2, 3]\n[[-2, 0, 4],\n [1, -6, 2]]\n"


def test_a_uint16_column_may_hold_bfloat16(opserve):
    pl.DataFrame({"x": X.astype(ml_dtypes.bfloat16).view(np.uint16)}).write_parquet("t.parquet")
    assert "[[-1, 0, 2]," in opserve.succeeds("run scale t.parquet --dtype bfloat16")


def test_lists_follow_the_files_dtype_and_dtype_converts(opserve):
    np.save("half.npy", np.float16([1, 2]))
    np.save("whole.npy", np.int16([1, 2]))
    assert opserve.succeeds("run add x=half.npy y=1") == "out: float16 [2]\n[2.0, 3.0]\n"
    assert "float64 [2]\n[2.0, 4.0]" in opserve.succeeds(
        "run add x=half.npy y=whole.npy --dtype FP64"
    )
    assert "[[0.0, 1.0, 0.0]," in opserve.succeeds("run one_hot x=whole.npy num_classes=3")


@pytest.mark.parametrize(
    "typed",
    [
        "x=[-1,0.5,20]",
        "x=[-1, 0.5, 20]",
        "x=-1,.5,2.e1",
        "'x=[-1.   0.5 20. ]'",
        "'x = (-1, +0.5, 20,)'",
        "'x=[\r\n\t−1,\u00a00.5,\n20\n]\n'",
        """'X=["-1", "0.5", "20"]'""",
    ],
)
def test_lists_as_people_type_them(opserve, typed):
    assert opserve.succeeds(f"run scale {typed}") == "out: float32 [3]\n[-1.0, 0.5, 20.0]\n"


@hypothesis.given(arrays.arrays(float, arrays.array_shapes(min_dims=0, max_side=3)))
def test_a_list_is_read_as_python_json_and_numpy_print_it(x):
    for text in (str(x.tolist()), json.dumps(x.tolist()), np.array2string(x, floatmode="unique")):
        read = lists.to_array("x", inline.parse("x", text), "float64", Memory())
        assert_array_equal(read, x, strict=True)


def test_a_long_summary_is_short_and_has_statistics(opserve):
    np.save("x.npy", np.append(np.arange(9999.0), np.nan))
    assert opserve.succeeds("run scale x.npy") == (
        "out: float64 [10000]  min 0  mean 4999  max 9998  (1 NaN or infinite)\n"
        "[0.0, 1.0, 2.0, ..., 9997.0, 9998.0, nan]\n"
    )


@pytest.mark.slow
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_drawn_seed_is_reported_and_repeats_the_run(opserve, server, is_remote):
    line = f"run dropout x={list(range(1, 65))}"
    _, first, note = opserve(f"{line} --url {server.url}" if is_remote else line)
    assert opserve(f"{line} {note.split()[0]}") == (0, first, "")
    assert opserve(line).out != first
    assert opserve(f"{line} is_test=true").err == ""


def test_one_runs_outputs_are_the_next_ones_inputs(opserve):
    opserve.succeeds("run dropout x=1,1,1,1,1,1,1,1 seed=42 -o forward.npz")
    out = opserve.succeeds("run dropout_grad forward.npz out_grad=1,2,3,4,5,6,7,8")
    assert "[2.0, 0.0, 0.0, 0.0, 10.0, 0.0, 14.0, 0.0]" in out
    opserve.succeeds("run dropout x=1,1,1,1,1 seed=42 --outputs mask -o mask.npy")
    assert np.load("mask.npy").tolist() == [1, 0, 0, 0, 1]


def test_the_environment_names_the_service(opserve, server, monkeypatch):
    monkeypatch.setenv("OPSERVE_URL", server.url)
    opserve.succeeds("run gelu x=[1] -o out.arrow")
    assert "cuda" in opserve.refuses("run gelu x=[1] --device cuda:7")
    facts = json.loads(pa.ipc.open_file("out.arrow").schema.metadata[b"opserve.info"])
    assert facts["attrs"] == {"approximate": False}
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OPSERVE_URL", f"127.0.0.1:{unused.getsockname()[1]}")
        assert "`opserve serve`" in opserve.refuses("run gelu x=1")
        opserve.succeeds("run gelu x=1 --url ''")


def test_a_terminal_sees_progress_both_ways(opserve, server, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    np.save("x.npy", np.ones(1 << 20, np.float32))
    monkeypatch.setattr(remote, "PROGRESS_DELAY", 0)
    line = f"run scale x.npy scale=3 --url {server.url} -o out.npy"
    assert opserve(line) == (0, "", "")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    opserve.succeeds(line)
    assert re.search(r"upload: .*4\.19M.*download: .*4\.19M", terminal.getvalue(), re.DOTALL)
    assert (np.load("out.npy") == 3).all()


@pytest.mark.parametrize("suffix", files.FORMATS)
def test_a_write_that_fails_midway_leaves_the_old_file(opserve, suffix):
    resource = pytest.importorskip("resource")
    np.save("x.npy", np.random.default_rng(0).random(50_000))
    Path(f"out{suffix}").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        message = opserve.refuses(f"run scale x.npy -o out{suffix}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"out{suffix}: cannot write it" in message
    assert (listing(), Path(f"out{suffix}").read_text()) == ([f"out{suffix}", "x.npy"], "old")


class Trap:
    def __reduce__(self):
        return Path("unpickled").touch, ()


def test_nothing_is_unpickled(opserve):
    np.save("x.npy", np.array([Trap()]))
    np.savez("x.npz", x=np.array([Trap()]))
    for name in ("x.npy", "x.npz"):
        assert "Object arrays cannot be loaded" in opserve.refuses(f"run gelu x={name}")
    assert listing() == ["x.npy", "x.npz"]


@pytest.mark.parametrize("name", WRITERS)
def test_a_damaged_file_is_named_or_read_but_never_a_traceback(opserve, name):
    WRITERS[name](name)
    whole, line = Path(name).read_bytes(), f"run gelu x={shlex.quote(name)}"
    for content in (whole[: len(whole) // 2], b"1,2,3\n", b""):
        Path(name).write_bytes(content)
        assert name in opserve.refuses(line)
    if name.endswith((".npy", ".npz", ".safetensors")):
        for at in range(0, len(whole), 7):
            Path(name).write_bytes(whole[:at] + bytes([whole[at] ^ 0x11]) + whole[at + 1 :])
            assert opserve(line).status in (0, 2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "required: OP"),
        ("gleu x=1", "did you mean 'gelu'"),
        ("minilm x=1", "A stored op needs --url"),
        ("gelu", "gelu: x: this input is required"),
        ("gelu x=1 aproximate=true", "did you mean 'approximate'"),
        ("gelu x=1 approximate=perhaps", "gelu: approximate: expected a valid boolean"),
        ("gelu x=1 x=2", "x: expected one tensor, got two"),
        ("gelu x=", "x: expected a number in each place"),
        ("gelu x=1,,2", "x: expected a number in each place"),
        ("gelu x=1;2", "x: expected a number, got '1;2'"),
        ("gelu x=[1,n/a]", "x: expected a number, got 'n/a'"),
        ("gelu x=1.e2,x", "x: expected a number, got 'x'"),
        ("gelu x=[1,2", "brackets that match"),
        ("gelu x=1,2]", "brackets that match"),
        ("gelu x=[[1],[2,3]]", "ragged"),
        ("gelu x=1e39", "overflows"),
        ("gelu x=1e999 --dtype float64", "overflows"),
        ("gelu [1,2]", "expected NAME=VALUE"),
        ("gelu x=missing.npy", "missing.npy: cannot read it: No such file or directory"),
        ("gelu x=table.csv", "table.csv: expected a name that ends in .npy, .npz"),
        ("gelu x=two.npz", "holds ['big', 'text']; choose one as two.npz:KEY"),
        ("gelu x=two.npz:bgi", "did you mean 'big'"),
        ("gelu two.npz", "give it as NAME=two.npz"),
        ("gelu x=two.npz:text", "x: expected real numbers in the file"),
        ("gelu x=two.npz:big --dtype float16", "x: expected numbers that fit float16"),
        ("gelu x=two.npz:big", "got int64"),
        ("one_hot x=two.npz:text num_classes=2", "x: expected the dtype int64"),
        ("gelu x=1 --dtype int16", "invalid choice"),
        ("gelu x=1 --device tpu", "device: expected auto, cpu"),
        ("gelu x=1 --outputs y", "unknown output 'y'"),
        ("gelu x=1 -o out.txt", "out.txt: expected a name that ends in"),
        ("gelu x=1 -o nowhere/out.npy", "there is no folder nowhere"),
        ("dropout x=1 -o out.npy", "choose one with --outputs"),
        ("mul x=[[1,2]] y=[[1,2]] -o out.npy", "mul: y: expected 2 rows"),
    ],
)
def test_a_mistake_gets_one_line_and_no_file(opserve, words, message):
    np.savez("two.npz", big=[10**6], text=["a"])
    assert message in opserve.refuses(f"run {words}")
    assert listing() == ["two.npz"]


def test_ops_lists_every_op_in_its_family_with_its_gradient_next(opserve):
    rows = [re.split("  +", line) for line in opserve.succeeds("ops").splitlines()]
    names, families, _ = zip(*rows, strict=True)
    assert sorted(names) == list(OPS)
    assert families[names.index("adamw")] == "training"
    assert "plug-ins" not in families, "list each built-in op in opserve/families.py"
    assert list(families) == sorted(families, key=families.index)
    for before, name in itertools.pairwise(names):
        assert not name.endswith("_grad") or name == f"{before}_grad"
    assert "did you mean 'gelu'" in opserve.refuses("ops gleu")
    assert "A stored op needs --url" in opserve.refuses("ops minilm")


@pytest.mark.parametrize("name", SOME_NOW)
def test_each_ops_page_has_an_example_that_runs(opserve, name):
    op, page = OPS[name], opserve.succeeds(f"ops {name}")
    assert all(word in page for word in (*op.inputs, *op.outputs))
    assert op.outputs[0] in opserve.succeeds(page.splitlines()[-1].replace("opserve", ""))


@pytest.mark.parametrize(
    ("words", "printed"),
    [
        ("cast x=[0.1,16777217] dtype=float64", "[0.1, 16777217.0]"),
        ("cast x=[0,9007199254740993] dtype=int64", "9007199254740993"),
        ("concat x0=[1] x1=[2] x2=[3]", "[1.0, 2.0, 3.0]"),
        ("reshape x=[1,2] shape=2,1", "float32 [2, 1]"),
        ("logical_not x=[true,false]", "[False,  True]"),
        ("scale x=[true,false]", "[1.0, 0.0]"),
        ("rms_norm_grad x=[0] out_grad=[0] -o alone.npy", ""),
        (
            "attention query=[[[[0]]]] key=[[[[0]],[[0]]]] value=[[[[1]],[[3]]]] "
            "mask=[false,true] --dtype float16",
            "[[[[3.0]]]]",
        ),
    ],
)
def test_lists_and_attributes_mean_what_the_op_needs(opserve, words, printed):
    assert printed in opserve.succeeds(f"run {words}")


@pytest.mark.parametrize("command", COMMANDS)
def test_help(opserve, capsys, command):
    with pytest.raises(SystemExit, match="0"):
        opserve(f"{command} --help")
    assert capsys.readouterr().out.startswith(f"usage: opserve {command}")


def test_as_a_process_the_status_tells_a_mismatch():
    words = [*OPSERVE, "check", "scale", "x=1", "--expect", "out=2"]
    done = subprocess.run(words, capture_output=True, text=True, env=clean_environment())
    assert (done.returncode, done.stderr) == (1, "")
    assert "scale: FAILED" in done.stdout


@pytest.mark.parametrize("suffix", [".npy", ".safetensors", ".parquet"])
def test_an_output_has_the_mode_of_the_file_it_replaces_or_of_any_new_file(opserve, suffix):
    path, plain = Path(f"out{suffix}"), Path("plain")
    plain.touch()
    opserve.succeeds(f"run gelu x=1,2 -o {path}")
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    opserve.succeeds(f"run gelu x=3,4 -o {path}")
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_home_folder_that_does_not_exist_is_a_missing_file(opserve):
    assert "~nobody-here/x.npy" in opserve.refuses("run gelu x=~nobody-here/x.npy")


def test_a_command_says_where_its_key_goes(opserve, start_server):
    url = start_server(env={"OPSERVE_API_KEYS": "sesame"}).url
    assert "put your key in OPSERVE_API_KEY" in opserve.refuses(f"status --url {url}")
