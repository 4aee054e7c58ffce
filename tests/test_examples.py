import re
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from examples import semantic_search
from opserve_client import Client
from tests.support.server import ROOT, clean_environment
from tests.support.simulated_gpu.machine import Machine


def run_example(name, server, folder, **variables):
    command = [sys.executable, ROOT / "examples" / name]
    environment = clean_environment(OPSERVE_URL=server.url if server else "", **variables)
    ended = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


@pytest.mark.slow
def test_training_on_digits(server, tmp_path):
    before = server.metric("opserve_requests_total", route="/graph")
    output = run_example("train_digits.py", server, tmp_path)
    assert float(output.partition("%")[0]) >= 96
    assert server.metric("opserve_requests_total", route="/graph") - before == 600 + 1
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow  # it downloads a model
def test_a_real_feed_forward_block(server, tmp_path):
    output = run_example("ffn_block.py", server, tmp_path)
    assert "backend: llvm" in output
    errors = [float(error) for error in re.findall(r"which is (\S+)", output)]
    assert len(errors) == 4
    assert max(errors) < 1e-5


@pytest.mark.slow  # it downloads a model
@pytest.mark.timeout(600)
def test_fine_tuning_raises_the_held_out_accuracy_of_an_op_for_another_key(start_server, tmp_path):
    server = start_server(env={"OPSERVE_API_KEYS": "trainer,caller"})
    keys = {"OPSERVE_API_KEY": "trainer", "OTHER_KEY": "caller"}
    output = run_example("fine_tune.py", server, tmp_path, **keys)
    before, after = map(float, re.findall(r"([\d.]+)%", output))
    assert after > max(before + 5, 80)
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow  # it downloads a model
@pytest.mark.timeout(600)
def test_learning_from_samples_raises_the_held_out_reward(start_server, tmp_path):
    output = run_example("learn_from_samples.py", start_server(), tmp_path)
    before, after = map(float, re.findall(r"held-out reward \w+: ([\d.]*\d)", output))
    assert after > before + 0.25
    assert output.count("logprobs are bit-equal") == 8


def embedded_by_onnx_runtime(texts):
    model = "Xenova/all-MiniLM-L6-v2"
    encoded = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json")).encode_batch(texts)
    ids, mask = (np.array([getattr(e, f) for e in encoded]) for f in ("ids", "attention_mask"))
    session = onnxruntime.InferenceSession(hf_hub_download(model, "onnx/model.onnx"))
    given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    totals = (session.run(None, given)[0] * mask[..., np.newaxis]).sum(1, np.float64)
    return totals / np.linalg.norm(totals, axis=1, keepdims=True)


@pytest.mark.slow  # it downloads a model
def test_semantic_search_needs_no_service_and_ranks_as_onnx_runtime_does(tmp_path):
    _, *lines = run_example("semantic_search.py", None, tmp_path).splitlines()
    scores, ranked = zip(*(line.split(maxsplit=1) for line in lines), strict=True)
    assert sorted(ranked) == sorted(semantic_search.SENTENCES)
    assert "dinner" in ranked[0]
    query, *found = embedded_by_onnx_runtime([semantic_search.QUERY, *ranked])
    np.testing.assert_allclose(np.float64(scores), sorted(found @ query)[::-1], rtol=0, atol=6e-4)
    np.testing.assert_allclose(np.float64(scores), found @ query, rtol=0, atol=6e-4)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["llvm", "cuda"])
def test_minilm_agrees_with_onnx_runtime(backend, start_server, tmp_path):
    if backend == "cuda":
        pytest.importorskip("cupy", reason="the pool looks for CuPy before it starts a GPU worker")
        server = start_server("--device", "cuda", env=Machine(tmp_path).environment())
    else:
        server = start_server()
    texts = [*semantic_search.SENTENCES[:2], "Yes."]
    with Client(server.url, timeout=200) as ops:
        ops.put("minilm", semantic_search.MODEL)
        reply = ops.call("minilm", {"text": texts})
    assert reply.backend == backend
    expected = embedded_by_onnx_runtime(texts)
    np.testing.assert_allclose(reply.outputs["embedding"], expected, rtol=0, atol=1e-5)
