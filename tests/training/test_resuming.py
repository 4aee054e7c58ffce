"""A run goes on to the same bits from its workspace or from a file."""

import os
import signal
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from opserve_client import Client, InvalidRequestError, VersionConflictError, WorkspaceGoneError
from tests.support.server import wait_until
from tests.training.support import (
    BATCHES,
    bits,
    classify,
    loss_with_dropout,
    losses,
    put_mlp,
    trainer_in,
)

KINDS = {"all": {}, "one matrix": {"train": "two"}, "lora": {"lora": "one", "lora_rank": 2}}


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_resumes_to_the_same_bits(ops, space, tmp_path, kind):
    whole = trainer_in(ops, space, loss_with_dropout, **KINDS[kind])
    losses(whole, BATCHES[:3])
    whole.save(tmp_path / "run.safetensors", {"epoch": "1"})
    expected = losses(whole, BATCHES[3:7])
    with ops.workspace() as other:
        loaded = trainer_in(ops, other, loss_with_dropout, **KINDS[kind])
        assert (loaded.load(tmp_path / "run.safetensors"), loaded.steps) == ({"epoch": "1"}, 3)
        found = losses(loaded, BATCHES[3:5])
        reopened = trainer_in(ops, ops.open_workspace(other.id), loss_with_dropout, **KINDS[kind])
        assert reopened.steps == 5
        assert found + losses(reopened, BATCHES[5:7]) == expected
        assert bits(other.fetch()) == bits(space.fetch())


def test_only_what_is_trained_is_saved(ops, space, tmp_path):
    space["unrelated"] = np.ones(3)
    trainer = trainer_in(ops, space, train="mlp/two")
    trainer.step(BATCHES[0])
    trainer.save(tmp_path / "run.safetensors")
    saved = load_file(tmp_path / "run.safetensors")
    parts = {w + part for w in ("mlp/two", "head") for part in ("", ".moment1", ".moment2")}
    assert saved.keys() == {"trainer.steps", "trainer.setup", *parts}
    assert saved["trainer.steps"] == 1


@pytest.mark.parametrize(
    ("options", "mention"),
    [
        ({"train": "two"}, r"'mlp/two' was not trained, and is now float64 \[6, 5\]"),
        ({"lora_rank": 3}, r"was float64 \[4, 2\], and is now float64 \[4, 3\]"),
        ({"lora_alpha": 1}, "lora_alpha/lora_rank was 8.0, and is now 0.5"),
    ],
)
def test_another_run_is_not_resumed(ops, space, tmp_path, options, mention):
    first = trainer_in(ops, space, **KINDS["lora"])
    first.step(BATCHES[0])
    first.save(tmp_path / "run.safetensors")
    with pytest.raises(InvalidRequestError, match=mention):
        trainer_in(ops, space, **KINDS["lora"] | options)
    with ops.workspace() as other:
        second, before = trainer_in(ops, other, **KINDS["lora"] | options), bits(other.fetch())
        with pytest.raises(InvalidRequestError, match=mention):
            second.load(tmp_path / "run.safetensors")
        assert bits(other.fetch()) == before


def test_a_run_with_no_steps_may_be_set_up_again(ops, space):
    trainer_in(ops, space, new_weights={"head": np.ones((9, 9))})
    assert trainer_in(ops, space, train="two").step(BATCHES[0]).applied


@pytest.mark.parametrize(
    ("change", "mention"),
    [
        ({"trainer.setup": None}, r"a trainer's save\(\) wrote"),
        ({"trainer.setup": np.frombuffer(b"[1", np.uint8)}, "damaged"),
        ({"trainer.setup": np.frombuffer(b'{"format": 2}', np.uint8)}, "a later opserve"),
        ({"head.moment2": None}, "expected it to hold 'head.moment2'"),
    ],
)
def test_a_damaged_file_changes_nothing(ops, space, tmp_path, change, mention):
    trainer, path = trainer_in(ops, space), tmp_path / "run.safetensors"
    trainer.save(path)
    save_file({n: x for n, x in (load_file(path) | change).items() if x is not None}, path)
    version = space.version
    with pytest.raises(InvalidRequestError, match=mention):
        trainer.load(path)
    assert space.describe()["version"] == version


def test_a_load_that_fails_half_way_is_not_taken_for_a_run(ops, space, tmp_path, monkeypatch):
    whole, path = trainer_in(ops, space), tmp_path / "run.safetensors"
    losses(whole, BATCHES[:3])
    whole.save(path)
    monkeypatch.setattr("opserve_client._saving.BATCH_BYTES", 200)  # as for a large model
    with ops.workspace() as other:
        trainer, store = trainer_in(ops, other), other._flows.store

        def store_three(tensors):
            if other.version > 3:
                raise KeyboardInterrupt
            return store(tensors)

        monkeypatch.setattr(other._flows, "store", store_three)
        with pytest.raises(KeyboardInterrupt):
            trainer.load(path)
        later = trainer_in(ops, ops.open_workspace(other.id))
        for each in (trainer, later):
            for use in (
                partial(each.step, BATCHES[3]),
                partial(getattr, each, "steps"),
                partial(each.save, path),
                partial(each.publish, "tuned", classify),
                each.weights,
            ):
                with pytest.raises(InvalidRequestError, match="load it again"):
                    use()
        later.load(path)
        assert losses(later, BATCHES[3:5]) == losses(whole, BATCHES[3:5])


@pytest.mark.slow
def test_a_run_goes_on_from_a_checkpoint_after_its_worker_is_killed(start_server, tmp_path):
    server = start_server("--state-dir", tmp_path, "--cpu-workers", 1)
    with Client(server.url) as ops, ops.workspace() as space:
        put_mlp(ops)
        trainer = trainer_in(ops, space, loss_with_dropout)
        losses(trainer, BATCHES[:2])
        space.checkpoint()
        expected, state = losses(trainer, BATCHES[2:5]), bits(space.fetch())
        os.kill(server.workers()[0]["pid"], signal.SIGKILL)
        with pytest.raises(WorkspaceGoneError):
            trainer.step(BATCHES[5])
        wait_until(lambda: server.http.get("/readyz").is_success)
        space.restore()
        with pytest.raises(VersionConflictError, match="has had 2 steps"):
            trainer.step(BATCHES[5])  # the run was rolled back, which must not pass unnoticed
        assert losses(trainer, BATCHES[trainer.steps : 5]) == expected
        assert bits(space.fetch()) == state
