"""What release 0.4.0 saved in format_2/ goes on as it did there. It is never written again.

The runs tune the models of tests/stored/format_2_text, which `state/` is laid over.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from opserve_client import Client, Trainer
from tests.stored.support import X, dense
from tests.support.server import Server
from tests.training.support import losses
from tests.tuning.support import batch

SAMPLE = Path(__file__).parent / "format_2"
EXPECTED = json.loads((SAMPLE / "expected.json").read_text())
BATCHES = [{name: batch(n)[name] for name in ("input_ids", "attention_mask")} for n in range(6)]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    state = tmp_path_factory.mktemp("state")
    for folder in (SAMPLE.parents[1] / "stored/format_2_text", SAMPLE / "state"):
        shutil.copytree(folder, state, symlinks=True, dirs_exist_ok=True)
    with Server("--state-dir", state, "--cpu-workers", 1) as server:
        yield server.url


def trainer_in(ops, space):
    def loss(g):
        return -g.call("chat", {name: g.input(name) for name in BATCHES[0]})["logprobs"]

    options = {"lora": ["q_proj", "v_proj"], "lora_rank": 2, "accumulate": 2}
    return Trainer(ops, space, loss, learning_rate=0.05, **options)


def assert_goes_on(trainer):
    assert (trainer.steps, trainer.pending) == (1, 1)
    np.testing.assert_allclose(losses(trainer, BATCHES[3:]), EXPECTED["later_losses"], rtol=1e-5)


def test_a_file_with_lora_and_a_pending_batch(url):
    with Client(url) as ops, ops.workspace() as space:
        trainer = trainer_in(ops, space)
        assert trainer.load(SAMPLE / "run.safetensors") == {"epoch": "1"}
        assert_goes_on(trainer)


def test_that_run_in_a_workspace_that_moved_to_disk_after_an_earlier_checkpoint(url):
    with Client(url) as ops:
        space = ops.open_workspace(EXPECTED["workspace"])
        assert_goes_on(trainer_in(ops, space))
        space.restore()
        assert (space["trainer.steps"], space["trainer.pending"]) == (0, 1)


def test_an_onnx_model_in_bfloat16_whose_files_are_links_to_a_deleted_ops(url):
    with Client(url) as ops:
        assert ops.describe("half")["precision"] == "bfloat16"
        answer = ops.call(f"half@{EXPECTED['fingerprint']}", {"x": X}).outputs["y"]
    assert answer.tolist() == dense().tolist()


@pytest.mark.parametrize("name", ["classifier", "chat"])
def test_opserve_tune_finds_its_broken_run(opserve, url, tmp_path, monkeypatch, name):
    shutil.copytree(SAMPLE / "tuning", tmp_path / "opserve/tuning")
    shutil.copy(SAMPLE / f"{name}.jsonl", tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    command, expected = EXPECTED[name]["command"], EXPECTED[name]["weights"]
    assert "resuming after step 2" in opserve.succeeds(f"{command} --url {url}")
    with Client(url) as ops:
        for weight, values in ops.weights("made", list(expected)).items():
            np.testing.assert_allclose(values, expected[weight], atol=1e-4)
