"""A run goes on with the version of its base that it began with."""

import numpy as np
import pytest

from opserve_client import Client, Graph, InvalidRequestError, Trainer
from tests.training.support import (
    BATCHES,
    FIRST,
    SMALL,
    X,
    bits,
    classify,
    losses,
    put_mlp,
    settings_of,
    trainer_in,
)

OTHER = {**FIRST, "one": -FIRST["one"]}


@pytest.mark.slow
def test_the_owner_replaces_the_base_during_another_teams_run(start_server, tmp_path):
    flags = ("--state-dir", tmp_path / "state", "--keep-versions", 1, "--cpu-workers", 1)
    server = start_server(*flags, env={"OPSERVE_API_KEYS": "owner,user"})
    with Client(server.url, api_key="owner") as owner, Client(server.url, api_key="user") as ops:
        put_mlp(owner, share=True)
        space, second = ops.workspace(), ops.workspace()
        trainer = trainer_in(ops, space, **settings_of(SMALL))
        put_mlp(owner, OTHER)
        found = losses(trainer, BATCHES[:2])
        trainer.save(tmp_path / "run.safetensors")
        found += losses(trainer_in(ops, space, **settings_of(SMALL)), BATCHES[2:4])
        np.testing.assert_allclose(found, SMALL["losses"][:4], rtol=1e-5)

        loaded = trainer_in(ops, second, **settings_of(SMALL))
        loaded.load(tmp_path / "run.safetensors")
        space.close()
        put_mlp(owner, {**FIRST, "two": -FIRST["two"]})
        assert losses(loaded, BATCHES[2:4]) == found[2:]
        loaded.publish("tuned", classify)
        expected = second.run(loaded.graph(classify), X).outputs
        assert bits(ops.call("tuned", X).outputs) == bits(expected)

        head_only = trainer_in(ops, space := ops.workspace(), train=())
        before = ops.call("mlp", X).outputs
        put_mlp(owner, OTHER)
        assert bits(space.run(head_only.graph(hidden), X).outputs) == bits(before)


def hidden(g, op="mlp"):
    return {"y": g.call(op, {"x": g.input("x")})["y"]}


def test_a_lora_is_published_over_its_own_base_again_and_again(ops, space):
    trainer = trainer_in(ops, space, lora="two")
    with ops.workspace() as other:
        expected = losses(undisturbed := trainer_in(ops, other, lora="two"), BATCHES[:4])
        answer = other.run(undisturbed.graph(hidden), X).outputs
    found = losses(trainer, BATCHES[:2])
    trainer.publish("mlp", hidden)
    resumed = trainer_in(ops, space, lora="two")
    assert found + losses(resumed, BATCHES[2:4]) == expected
    resumed.publish("mlp", hidden)
    np.testing.assert_allclose(ops.call("mlp", X).outputs["y"], answer["y"], atol=1e-12)
    with ops.workspace() as other:
        names = [name.rpartition("/")[2] for name in trainer_in(ops, other).trained]
        assert sorted(names) == ["head", "one", "one.bias", "two"]


def test_two_versions_of_one_op_are_two_models(ops, space):
    teacher = f"mlp@{ops.describe('mlp')['fingerprint']}"
    taught = ops.call("mlp", X).outputs["y"]
    put_mlp(ops, OTHER)

    def distance(g):
        return (hidden(g, teacher)["y"] - hidden(g)["y"]) ** 2

    trainer = Trainer(ops, space, distance, learning_rate=0.01, freeze=f"{teacher}/*")
    assert sorted(trainer.trained) == ["mlp/one", "mlp/one.bias", "mlp/two"]
    expected = np.mean((taught - ops.call("mlp", X).outputs["y"]) ** 2)
    assert trainer.step(X).loss == pytest.approx(expected)


def test_a_base_with_no_weights_is_kept_from_the_start(ops, space):
    square = Graph()
    square.output(y=(x := square.input("x")) * x)
    ops.put("square", square)

    def loss(g):
        return g.call("square", {"x": g.stored("w")})["y"]

    trainer = Trainer(ops, space, loss, learning_rate=0.1, new_weights={"w": np.full(2, 3.0)})
    ops.delete("square")
    assert trainer.step().loss == 9


def test_a_file_whose_base_is_no_longer_kept_changes_nothing(ops, space, tmp_path):
    with ops.workspace() as gone:
        trainer_in(ops, gone).save(tmp_path / "run.safetensors")
    ops.delete("mlp")
    put_mlp(ops, OTHER)
    trainer, before = trainer_in(ops, space), bits(space.fetch())
    with pytest.raises(InvalidRequestError, match=r"used mlp@\w{16}, and this one uses mlp@\w{16}"):
        trainer.load(tmp_path / "run.safetensors")
    assert bits(space.fetch()) == before
