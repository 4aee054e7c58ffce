"""`opserve run` and `serve --op` with a folder or a hub id."""

import shutil
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from tests.models.folders import MAX_LENGTH
from tests.support.server import OPSERVE, clean_environment
from tests.text.support import expected, send, store_folder, values_of

TEXTS = ["a cat", "x = 1, see notes.txt", "dog " * 200]


def test_run_takes_texts_from_words_and_files(opserve, embedder, tmp_path):
    wanted = expected(embedder, TEXTS, limit=MAX_LENGTH)
    (tmp_path / "lines.txt").write_text("\ufeff" + "\r\n".join(TEXTS) + "\r\n")
    pyarrow.parquet.write_table(pa.table({"id": [1, 2, 3], "body": TEXTS}), "t.parquet")
    for words in (" ".join(f"text='{t}'" for t in TEXTS), "text=lines.txt", "text=t.parquet:body"):
        outcome = opserve(f"run {embedder} {words} truncate=true -o out.npy")
        assert (outcome.status, outcome.err) == (0, "1 of the texts were cut: rows [2]\n")
        np.testing.assert_array_equal(np.load("out.npy"), wanted)
    assert "text[2]: expected at most 128" in opserve.refuses(f"run {embedder} text=lines.txt")
    assert "linse.txt" in opserve.refuses(f"run {embedder} text=linse.txt")
    assert "'body'" in opserve.refuses(f"run {embedder} text=t.parquet")
    assert opserve.succeeds(f"run {embedder} input_ids=[[2,5,3]]").startswith("embedding: float32")


@pytest.mark.slow
def test_run_calls_a_stored_model(opserve, clean, reranker):
    store_folder(clean, "r", reranker)
    opserve.succeeds(f"run r text='a cat' text_pair=dog --url {clean.url} -o out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), expected(reranker, ["a cat"], ["dog"]))
    assert opserve.succeeds(f"run r input_ids=[[2,3]] --url {clean.url}").startswith("logits")
    assert "inputs:\n  text " in opserve.succeeds(f"ops r --url {clean.url}")


@pytest.mark.slow
def test_serve_reads_tokenizers_before_any_call(start_server, embedder, tmp_path):
    """Reading one holds the GIL, which would stall every other caller."""
    with start_server("--state-dir", tmp_path / "state", "--op", f"e={embedder}") as server:
        (stored,) = (tmp_path / "state").rglob("tokenizer.json")
        stored.unlink()
        assert server.http.post("/ops/e/tokenize", json={"inputs": {"text": "a"}}).is_success


@pytest.mark.slow
def test_serve_stores_a_folder_or_a_hub_id_once(start_server, embedder, reranker, tmp_path):
    """The hub's library finds this model in its cache, and is never let online."""
    cached, commit = tmp_path / "hub/models--some--model", "0" * 40
    shutil.copytree(reranker, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    offline = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    flags = "--state-dir", tmp_path / "state", "--op", f"e={embedder}", "--op", "r=some/model"
    for _ in range(2):
        with start_server(*flags, env=offline) as server:
            for name, folder in (("e", embedder), ("r", reranker)):
                reply = send(server, name, TEXTS[:2])
                np.testing.assert_array_equal(values_of(reply), expected(folder, TEXTS[:2]))
                assert reply.json()["op"] == f"{name}@1"
        shutil.rmtree(cached, ignore_errors=True)
    command = [*OPSERVE, "serve", "--port", "0", "--device", "cpu", "--op", "r=some/other"]
    ended = subprocess.run(
        command, capture_output=True, text=True, env=clean_environment(**offline)
    )
    assert ended.returncode == 2
    assert "--op r=some/other: no such file or folder here" in ended.stderr
