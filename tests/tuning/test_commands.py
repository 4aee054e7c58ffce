"""`opserve tune` and `opserve get`, on small random models."""

import json
import random
import re
import subprocess
import tarfile

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from opserve.cli.tuning.data import Example
from opserve.cli.tuning.heads import with_new_head
from opserve.cli.tuning.tasks import Embedder
from opserve.state.versions import read_text_model
from opserve_client import Client, ConnectionFailedError, InvalidRequestError, Trainer
from opserve_client._downloads import Download
from tests.models.folders import ENCODERS, write_folder
from tests.models.vocabularies import WORDS
from tests.stored.support import keys_file
from tests.support.server import OPSERVE, clean_environment, wait_until
from tests.tuning.support import write_adapter


def rows_for(task, count=120):
    """A text's first word decides its label, its passage and its answer."""
    draw, keys = random.Random(0), WORDS[:4]
    for _ in range(count):
        key, other = draw.sample(keys, 2)
        text, is_match = " ".join([key, key, *draw.choices(WORDS[4:], k=2)]), draw.random() < 0.5
        yield {
            "classifier": {"text": text, "label": key},
            "embedder": {"query": text, "passage": WORDS[4 + keys.index(key)]},
            "reranker": {"query": text, "passage": keys[is_match], "label": is_match},
            "chat model": {"prompt": text, "completion": f"{key} {key}"},
        }[task] | ({"negative": other} if task == "embedder" and is_match else {})


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def figures(out):
    return [float(figure) for figure in re.findall(r"(?:before|after): (\S+)", out)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "base", "flags"),
    [
        ("classifier", "emb", "--lora 4 --plot loss.png"),
        ("embedder", "emb", ""),
        ("reranker", "cls", ""),
        ("chat model", "lm", "--batch-size 32"),
    ],
)
def test_each_task_improves_its_figure(opserve, server, ops, stored, tmp_path, task, base, flags):
    data = write_rows(tmp_path / "rows.jsonl", rows_for(task))
    options = f"--epochs 10 --learning-rate 5e-3 {flags} --url {server.url}"
    out = opserve.succeeds(f"tune {stored(base)} {data} --as made {options}")
    before, after = figures(out)
    assert after < before - 0.1 if task == "chat model" else after > before + 0.1, out
    assert out.splitlines()[-1].startswith("stored made@")
    assert not ops.workspaces()
    assert bool(ops.describe("made")["uses"]) == (task == "chat model")
    if task == "classifier":
        assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
        labels, rows = ops.describe("made")["text"]["labels"], list(rows_for(task))
        logits = ops.call("made", {"text": [row["text"] for row in rows]}).outputs["logits"]
        assert (
            np.mean([labels[n] == r["label"] for n, r in zip(logits.argmax(1), rows, strict=True)])
            > 0.8
        )
        assert not [op for op in server.http.get("/ops").json()["ops"] if "tune-" in op["name"]]


@pytest.mark.slow
def test_a_model_that_got_worse_or_has_a_taken_name_is_kept_for_another_try(
    opserve, server, stored, tmp_path
):
    data = write_rows(tmp_path / "rows.jsonl", rows_for("chat model", 20))
    line = f"tune {stored('lm')} {data} --as worse --lora 0 --learning-rate 30 --url {server.url}"
    status, out, _ = opserve(line)
    assert (status, server.http.get("/ops/worse").status_code) == (1, 404)
    forced = opserve.succeeds(f"{line} --force")
    assert "resuming after step 6" in forced
    assert figures(forced) == figures(out)
    status, _, err = opserve(f"{line} --force --as embedding")
    assert (status, "built-in op's name; the run is saved" in err) == (2, True)
    assert "resuming after step 6" in opserve.succeeds(f"{line} --force")


@pytest.mark.slow
def test_a_plot_that_cannot_be_written_loses_no_work(opserve, server, stored, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", rows_for("chat model", 20))
    (tmp_path / "loss.png").mkdir()
    flags = f"--epochs 1 --plot loss.png --force --url {server.url}"
    status, out, err = opserve(f"tune {stored('lm')} {data} --as plotted {flags}")
    assert (status, "stored plotted@" in out, "loss.png" in err) == (2, True, True)


@pytest.mark.slow
def test_batches_that_go_in_parts_train_as_whole_ones(
    opserve, server, stored, tmp_path, monkeypatch
):
    data = write_rows(tmp_path / "rows.jsonl", rows_for("chat model", 20))
    line = f"tune {stored('lm')} {data} --as parts --learning-rate 5e-3 --url {server.url}"
    whole = figures(opserve.succeeds(line))
    monkeypatch.setattr("opserve.cli.tuning.fitting.most_tokens", lambda *_: 60)
    assert figures(opserve.succeeds(line)) == pytest.approx(whole, abs=2e-4)


@pytest.mark.slow
def test_a_head_that_is_served_by_sigmoids_is_replaced(opserve, server, ops, tmp_path):
    folder, _ = with_new_head(write_folder(tmp_path / "base", "bert"), WORDS[:4], 0)
    config = json.loads((file := folder / "config.json").read_text())
    file.write_text(json.dumps(config | {"problem_type": "multi_label_classification"}))
    ops.put("several", folder)
    data = write_rows(tmp_path / "rows.jsonl", rows_for("classifier", 20))
    opserve.succeeds(f"tune several {data} --as single --epochs 1 --force --url {server.url}")
    reply = server.http.post("/v1/classify", json={"model": "single", "input": "cat"}).json()
    assert sum(reply["data"][0]["probs"]) == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.parametrize(("task", "base"), [("classifier", "emb"), ("chat model", "lm")])
def test_a_killed_run_resumes_to_the_same_bits(
    opserve, start_server, folders, tmp_path, monkeypatch, task, base
):
    data, state = write_rows(tmp_path / "rows.jsonl", rows_for(task, 35)), tmp_path / "state"
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    line = f"tune {base} {data} --epochs 20 --batch-size 32 --force"

    def begin(server):
        """Start the command, and return once it has saved another step."""

        def saved():
            return [path.stat().st_mtime_ns for path in tmp_path.glob("*/tuning/*/run.safetensors")]

        words = [*OPSERVE, *f"{line} --as broken --save-seconds 0 --url {server.url}".split()]
        earlier, pipes = saved(), dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(words, env=clean_environment(), text=True, **pipes)
        wait_until(lambda: saved() != earlier or process.poll() is not None, 120)
        return process

    first = start_server("--state-dir", state, "--op", f"{base}={folders[base]}")
    with begin(first) as process:
        process.kill()
    with begin(first) as process:
        assert len(first.http.get("/workspaces").json()["workspaces"]) == 1
        first.process.kill()
        assert "the same command resumes this run" in process.communicate()[1]
    second = start_server("--state-dir", state)
    assert "resuming after step" in opserve.succeeds(f"{line} --as broken --url {second.url}")
    opserve.succeeds(f"{line} --as whole --url {second.url}")
    with Client(second.url) as ops:
        broken, whole = ops.weights("broken"), ops.weights("whole")
    assert all(broken[name].tobytes() == whole[name].tobytes() for name in whole)
    assert not list(tmp_path.glob("*/tuning/*"))


def test_a_long_text_is_named_by_its_line(opserve, server, stored, tmp_path):
    rows = list(rows_for("embedder", 300))
    rows[290]["passage"] = "cat " * 500
    data = write_rows(tmp_path / "rows.jsonl", rows)
    status, _, err = opserve(f"tune {stored('emb')} {data} --as long --url {server.url}")
    assert status == 2
    assert re.search(r"rows.jsonl: line 291: expected at most \d+ tokens.*--truncate", err)


def test_duplicates_are_not_each_others_negatives(ops, stored):
    pairs = [("cat", "red"), ("dog", "RED"), ("Cat", "blue"), ("bird", "green", "blue")]
    task = Embedder(ops, stored("emb"), [Example("", pair) for pair in pairs], None)
    batch = task.batch(range(4))
    assert batch["labels"].tolist() == [4, 4, 5, 6]  # red, blue and green follow the queries
    counted = [np.flatnonzero(row == 0).tolist() for row in batch["hiding"]]
    assert counted == [[4, 6], [4, 5, 6], [5, 6], [4, 5, 6]]


@pytest.mark.parametrize("model_type", ENCODERS)
def test_every_encoder_takes_a_new_head(tmp_path, model_type):
    folder, head = with_new_head(write_folder(tmp_path, model_type, shards=2), ["a", "b", "c"], 0)
    model = read_text_model("model", folder)
    assert model.labels == ("a", "b", "c")
    assert set(head) <= model.op.stored.weights.keys()


def test_get_writes_the_folder_that_was_put(opserve, server, stored, folders, tmp_path):
    opserve.succeeds(f"get {stored('emb')} out --url {server.url}")
    written, given = (
        {path.relative_to(root): path.read_bytes() for path in root.rglob("*.*")}
        for root in (tmp_path / "out", folders["emb"])
    )
    assert written == given
    assert "new or empty folder" in opserve.refuses(f"get emb out --url {server.url}")
    assert "expected a text model or an ONNX" in opserve.refuses(f"get gelu no --url {server.url}")
    assert not (tmp_path / "no").exists()
    whole = server.http.get("/ops/emb/files").content
    with Download("emb", tmp_path / "cut") as download:
        download.add(whole[: -2 * tarfile.BLOCKSIZE])
        with pytest.raises(ConnectionFailedError):
            download.unpack()


def test_get_writes_an_onnx_file_that_onnx_runtime_runs(ops, stored, tmp_path):
    w, b, x = np.random.default_rng(0).normal(size=(3, 4, 4)).astype(np.float32)
    nodes = [
        helper.make_node("Constant", [], ["b"], value=numpy_helper.from_array(b)),
        helper.make_node("Gemm", ["x", "w", "b"], ["y"]),
    ]
    ports = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [4, 4])] for name in "xy")
    graph = helper.make_graph(nodes, "affine", *ports, [numpy_helper.from_array(w, "w")])
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    first = ops.put("affine", model.SerializeToString())
    file = ops.get("affine", tmp_path) / "model.onnx"
    (found,) = onnxruntime.InferenceSession(file).run(None, {"x": x})
    np.testing.assert_allclose(found, x @ w + b, atol=1e-5)
    assert ops.put("affine", file)["fingerprint"] == first["fingerprint"]
    ops.put("narrow", base="affine", precision="int8")
    assert (ops.get("narrow", tmp_path / "narrow") / "model.onnx").read_bytes() == file.read_bytes()


@pytest.mark.slow
def test_an_adapter_of_another_teams_private_base_is_refused_in_plain_words(
    opserve, start_server, folders, tmp_path, monkeypatch
):
    server = start_server("--keys-file", keys_file(tmp_path, "ann", "bob"))
    with Client(server.url, api_key="ann") as ops:
        ops.put("lm", folders["lm"])
        files = write_adapter(tmp_path / "files", folders["lm"], ["q_proj"])
        ops.put("lent", files, base="lm", share=True)
    monkeypatch.setenv("OPSERVE_API_KEY", "bob")
    for task in ("chat model", "classifier"):
        data = write_rows(tmp_path / "rows.jsonl", rows_for(task, 20))
        refusal = opserve.refuses(f"tune lent {data} --as own --url {server.url}")
        assert "lent: this adapter's base is not shared" in refusal

    def loss(g):
        return g.call("lent", {"input_ids": g.input("ids")})["logprobs"]

    with Client(server.url, api_key="bob") as ops, ops.workspace() as space:
        with pytest.raises(InvalidRequestError, match="lora: expected none, since lent is an adap"):
            Trainer(ops, space, loss, lora="all-linear", learning_rate=1)
        with pytest.raises(InvalidRequestError, match="lent: this adapter's base is not shared"):
            Trainer(ops, space, loss, learning_rate=1).publish("own")
