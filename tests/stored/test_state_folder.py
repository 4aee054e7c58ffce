"""--state-dir, through restarts, kills, damage and a full disk."""

import contextlib
import hashlib
import itertools
import json
import random
import shutil
import subprocess
import threading
from pathlib import Path

import httpx
import numpy as np
import onnx
import pytest
import safetensors.numpy

from opserve.problems import StartError
from opserve.state.folder import StateFolder
from opserve.store.shelf import Shelf
from opserve_kernels.ops.registry import builtin_ops
from tests.ops import philox
from tests.stored.support import (
    B,
    W,
    X,
    call,
    dense,
    dense_gradients,
    dense_onnx,
    outputs_of,
    put,
    stamped_graph,
    store,
    stored_names,
    version_folders,
)
from tests.support.server import Server, wait_until
from tests.support.wire import assert_problem

HERE = Path(__file__).parent
# Release 0.3.0 wrote this folder. Every later release must open it, so it is never written again.
SAMPLE = HERE / "format_1"
SAMPLE_KEYS = {"OPSERVE_API_KEYS": "sample-key,other-key"}


@contextlib.contextmanager
def opened(folder):
    """The stored ops, as a starting service finds them."""
    with contextlib.closing(StateFolder(folder, is_shared=False)) as state:
        yield Shelf(state, builtin_ops()).open()


def weights_in(version):
    return safetensors.numpy.load_file(version.folder / "weights.safetensors")


@pytest.fixture
def sample(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "state")


def test_the_first_format_opens(start_server, sample):
    server = start_server("--state-dir", sample, "--threads", 1, env=SAMPLE_KEYS)
    assert stored_names(server) == ["Noisy.v2", "dense", "twice"]
    assert outputs_of(call(server, "dense@2", x=X)) == {"y": dense().tolist()}
    # It was made over version 1 of dense, whose weight had the other sign.
    assert outputs_of(call(server, "twice@1", x=X)) == {"y": (2 * dense(w=-W)).tolist()}
    # The mask of its one node, which drops a quarter, stays the same in later releases too.
    seed = int.from_bytes(hashlib.blake2b(b"5 0", digest_size=8).digest(), "little")
    kept = [4 * (u >= 0.25) for u in philox.uniforms(64, seed, 2, philox.DROPOUT)]
    assert outputs_of(call(server, "Noisy.v2", {"seed": 5, "offset": 2}, x=[3] * 64)) == {"y": kept}
    refused = server.http.delete("/ops/dense", headers={"authorization": "Bearer other-key"})
    assert_problem(refused, 403, "forbidden")
    assert store(server, "dense", stamped_graph(1))["version"] == 3
    with pytest.raises(StartError, match="another service is using"):
        StateFolder(sample, is_shared=False)


def test_the_safetensors_library_reads_the_weights(sample):
    with opened(sample) as found:
        weights = weights_in(found.versions["dense"])
    assert {name: w.tolist() for name, w in weights.items()} == {"w": W.tolist(), "b": B.tolist()}


@pytest.mark.parametrize(
    ("text", "mention"), [('{"format": 3}', "from a later release"), ("{", r"format\.json")]
)
def test_an_unknown_format_is_left_as_it_is(sample, text, mention):
    (sample / "format.json").write_text(text)
    with pytest.raises(StartError, match=mention):
        StateFolder(sample, is_shared=False)
    assert (sample / "format.json").read_text() == text


@pytest.mark.parametrize("harm", ["flipped", "cut", "removed"])
@pytest.mark.parametrize("file", ["record", "manifest.json", "model.onnx", "weights.safetensors"])
def test_a_damaged_op_keeps_its_files_and_the_others_open(sample, caplog, file, harm):
    (record,) = sample.glob("ops/names/dense-*")
    folder = sample / "ops/versions" / json.loads(record.read_text())["id"]
    victim, before = record if file == "record" else folder / file, version_folders(sample)
    data = victim.read_bytes()
    if harm == "removed":
        victim.unlink()
    else:
        victim.write_bytes(data[:-9] if harm == "cut" else data[:-1] + bytes([data[-1] ^ 1]))
    with opened(sample) as found:
        assert found.versions.keys() == {"Noisy.v2", "twice"}
    if (file, harm) != ("record", "removed"):  # which is how an op is deleted
        assert "damaged" in caplog.text
        assert version_folders(sample) == before


def test_a_record_with_one_wrong_digit_costs_no_files(sample):
    (record,) = sample.glob("ops/names/dense-*")
    text, before = record.read_text(), version_folders(sample)
    right = json.loads(text)["id"]
    record.write_text(text.replace(f'{right}":', f'{int(right, 16) ^ 1:032x}":'))
    with opened(sample):
        assert version_folders(sample) == before


def test_a_folder_restored_without_its_records_costs_no_files(sample):
    before = version_folders(sample)
    shutil.rmtree(sample / "ops/names")
    with pytest.raises(StartError, match="names is missing"), opened(sample):
        pass
    assert version_folders(sample) == before


@pytest.mark.slow
def test_an_op_with_a_damaged_record_keeps_its_name_and_the_versions_inside_it(
    start_server, sample
):
    server = start_server("--state-dir", sample, env=SAMPLE_KEYS)
    node = {"op": "dense", "inputs": {"x": "x"}, "outputs": {"y": "y"}}
    store(server, "outer", {"arguments": ["x"], "nodes": [node], "outputs": ["y"]})
    server.stop()
    (record,) = sample.glob("ops/names/outer-*")
    whole = record.read_bytes()
    record.write_bytes(whole[:-9])
    with Server("--state-dir", sample, env=SAMPLE_KEYS) as server:
        assert server.http.delete("/ops/dense").status_code == 204
        assert_problem(put(server, "outer", stamped_graph(1)), 403, "forbidden", "damaged")
    record.write_bytes(whole)
    with opened(sample) as found:
        assert "outer" in found.versions


@pytest.mark.slow
def test_a_restart_with_the_op_flag_keeps_a_later_put(tmp_path):
    onnx.save(dense_onnx(), file := tmp_path / "model.onnx")
    flags = ("--op", f"dense={file}", "--state-dir", tmp_path / "state")
    with Server(*flags) as server:
        store(server, "dense", dense_onnx(-W))
    with Server(*flags) as server:
        assert outputs_of(call(server, "dense@2", x=X)) == {"y": dense(w=-W).tolist()}


@pytest.mark.slow
def test_a_stored_op_keeps_a_name_that_a_later_release_builds_in(start_server, sample, tmp_path):
    plugin = tmp_path / "later.py"
    plugin.write_text("from opserve_kernels.extend import *\n@elementwise\ndef dense(x): return -x")
    server = start_server("--state-dir", sample, "--plugin", plugin, "--allow-anonymous")
    for _ in range(3):
        assert outputs_of(call(server, "dense", x=X)) == {"y": dense().tolist()}
    gradients = outputs_of(call(server, "dense_grad", x=X, y_grad=np.ones((3, 3), "f4")))
    assert gradients["x_grad"] == dense_gradients()["x"].tolist()
    assert store(server, "dense", stamped_graph(1))["version"] == 3
    server.http.delete("/ops/dense")
    assert outputs_of(call(server, "dense", x=[1])) == {"out": [-1]}


@pytest.mark.slow
def test_a_kill_before_any_step_leaves_the_old_version_or_the_new(tmp_path):
    state, copies = tmp_path / "state", tmp_path / "copies"
    watching = {"WATCHED_FOLDER": state, "COPIES_FOLDER": copies, "PYTHONPATH": HERE / "site"}
    flags = ("--state-dir", state, "--keep-versions", 2)
    with Server(*flags, env={n: str(v) for n, v in watching.items()}) as server:
        store(server, "m", stamped_graph(1))
        store(server, "m", dense_onnx())
        store(server, "m", stamped_graph(3))
        wait_until(lambda: len(version_folders(state)) == 2)
        server.http.delete("/ops/m")
        wait_until(lambda: not version_folders(state))

    def left_in(copy):
        with opened(copy) as found:
            assert len(version_folders(copy)) == len([*found.ledger.kept()]) == len(found.loaded)
            assert len(list(copy.glob("ops/names/*"))) == len(found.records)
            return [
                (k.version, {n: w.tolist() for n, w in weights_in(found.loaded[k.id]).items()})
                for k in found.ledger.kept()
            ]

    moments = [left_in(copy) for copy in sorted(copies.iterdir())]
    assert len(moments) > 40
    first, third = ((n, {"a": [n, n], "b": [n, n]}) for n in (1, 3))
    second = (2, {"w": W.tolist(), "b": B.tolist()})
    stages = [[], [first], [second, first], [third, second], []]
    assert [found for found, _ in itertools.groupby(moments)] == stages


@pytest.mark.slow
def test_real_kills_lose_nothing_that_was_answered(tmp_path):
    answered, size, chance = 0, 50_000, random.Random(0)
    for _ in range(4):
        with Server("--state-dir", tmp_path, "--threads", 1) as server:
            if answered:
                version = server.http.get("/ops/m").json()["version"]
                assert version in (answered, answered + 1)
                got = outputs_of(call(server, "m", x=1))
                assert got == {"by_a": [version] * size, "by_b": [version] * size}
                assert len(version_folders(tmp_path)) == min(version, 5)
                answered = version
            answered = store(server, "m", stamped_graph(answered + 1, size))["version"]
            threading.Timer(chance.uniform(0, 0.3), server.process.kill).start()
            with contextlib.suppress(httpx.TransportError):
                while True:
                    answered = store(server, "m", stamped_graph(answered + 1, size))["version"]


@pytest.mark.slow
def test_a_full_disk_is_a_507_and_changes_nothing(start_server, tmp_path):
    script = f'mount -t tmpfs -o size=256k none {tmp_path} && exec "$@"'
    small_disk = ("unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh")
    if not shutil.which("unshare") or subprocess.run([*small_disk, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    server = start_server("--state-dir", tmp_path, prefix=small_disk)
    state = Path(f"/proc/{server.process.pid}/root{tmp_path}")
    store(server, "m", stamped_graph(1))
    large = onnx.numpy_helper.from_array(np.ones((100_000, 3), "f4"), "w")
    model = dense_onnx()
    model.graph.initializer[0].CopyFrom(large)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 100_000
    for source in (stamped_graph(2, 100_000), model):
        assert_problem(put(server, "m", source), 507, "out_of_memory", "disk")
    assert outputs_of(call(server, "m@1", x=1))["by_a"] == [1, 1]
    wait_until(lambda: len(version_folders(state)) == 1)

    for stamp in range(2, 7):  # the disk holds three of these
        made = store(server, "m", stamped_graph(stamp, 7000))
    assert made["versions"][-3:] == [4, 5, 6]
    assert 3 not in made["versions"]

    with contextlib.suppress(OSError):
        (state / "filler").write_bytes(bytes(1 << 20))
    assert_problem(put(server, "m", stamped_graph(2)), 507, "out_of_memory", "disk")
    assert server.http.delete("/ops/m").status_code == 204  # which must need no room


@pytest.mark.slow
def test_the_op_flag_makes_a_version_only_when_its_file_has_changed(tmp_path):
    file, state = tmp_path / "model.onnx", tmp_path / "state"
    for w, version in ((W, 1), (W, 1), (-W, 2)):
        onnx.save(dense_onnx(w), file)
        with Server("--op", f"dense={file}", "--state-dir", state, env=SAMPLE_KEYS) as server:
            assert outputs_of(call(server, f"dense@{version}", x=X)) == {"y": dense(w=w).tolist()}
            assert_problem(server.http.delete("/ops/dense"), 403, "forbidden")
            assert server.http.get("/ops/dense").json()["versions"] == [1, 2][:version]


@pytest.mark.slow
def test_with_no_state_folder_ops_end_with_the_service(tmp_path):
    def folders():
        return list(tmp_path.glob("opserve-*"))

    with Server(env={"TMPDIR": str(tmp_path)}) as killed:
        store(killed, "m", stamped_graph(1))
        killed.process.kill()
    (left,) = folders()
    with Server(env={"TMPDIR": str(tmp_path)}) as server:
        assert put(server, "m", stamped_graph(1)).status_code == 201
        assert not left.exists()
    assert not folders()
