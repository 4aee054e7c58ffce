"""`Trainer` on text models."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from opserve_client import InvalidRequestError, Trainer, VersionConflictError, pack
from tests.models.decoders import write_decoder
from tests.models.folders import write_weights
from tests.tuning import support
from tests.tuning.conftest import NAMES

TEXTS = ["the cat sat", "a dog", "one small red house"]


def model(g, name, form="offsets"):
    return g.call(name, {port: g.input(port) for port in ("input_ids", form)})


def classifier_loss(g, name="cls", form="offsets"):
    return g.cross_entropy(model(g, name, form)["logits"], g.input("labels"))


def language_loss(g, name="lm", form="offsets"):
    logprobs, mask = model(g, name, form)["logprobs"], g.input("loss_mask").astype("float32")
    g.output(logprobs=logprobs)
    return -g.sum(logprobs * mask) / g.sum(mask)


LOSSES = {"cls": classifier_loss, "lm": language_loss}


def batch(name, *numbers, is_packed=True):
    parts = [support.batch(number) for number in numbers]
    joined = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    del joined["loss_mask" if name == "cls" else "labels"]
    if not is_packed:
        return joined
    packed = pack(joined)  # in one size, so that a test plans once
    by_token = (key for key in ("input_ids", "loss_mask") if key in packed)
    return packed | {
        k: np.pad(packed[k], (0, 48 * len(numbers) - len(packed[k]))) for k in by_token
    }


def lora_trainer(ops, space, name, layers, **options):
    settings = {
        "lora_rank": support.RANK,
        "lora_alpha": support.ALPHA,
        "learning_rate": support.RATE,
    }
    trainer = Trainer(ops, space, LOSSES[name], lora=layers, **settings | options)
    firsts = space.fetch([each for each in trainer.trained if each.endswith(".lora_a")])
    layer_of = {key: key.partition("/")[2].removesuffix(".weight.lora_a") for key in firsts}
    space.update({key: support.values(layer_of[key], x.shape) for key, x in firsts.items()})
    return trainer


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("classifier", "full"),
        ("language model", "lora"),
        pytest.param("classifier", "lora", marks=pytest.mark.slow),
        pytest.param("language model", "full", marks=pytest.mark.slow),
    ],
)
def test_twenty_steps_follow_pytorch_and_peft(ops, stored, recorded, kind, method):
    name = stored(NAMES[kind])
    with ops.workspace() as space:
        if method == "lora":
            trainer = lora_trainer(ops, space, name, support.LAYERS[kind])
        else:
            trainer = Trainer(ops, space, LOSSES[name], learning_rate=support.RATE)
        losses = [trainer.step(batch(name, number)).loss for number in range(support.STEPS)]
    np.testing.assert_allclose(losses, recorded[f"{kind}/{method}"], atol=1e-3)


@pytest.mark.parametrize("name", ["lm", pytest.param("cls", marks=pytest.mark.slow)])
def test_four_accumulated_batches_equal_one_of_four_times_the_size(ops, stored, name):
    """A large epsilon makes the update follow the gradient's size, and not only its sign."""
    layers, options = "all-linear", {"epsilon": 1, "learning_rate": 1}
    with ops.workspace() as one, ops.workspace() as four:
        whole = lora_trainer(ops, one, stored(name), layers, **options)
        parts = lora_trainer(ops, four, name, layers, accumulate=4, **options)
        for first in (0, 2):
            expected = whole.step(batch(name, *range(first, first + 4)))
            steps = [parts.step(batch(name, number)) for number in range(first, first + 4)]
            assert [step.applied for step in steps] == [False, False, False, True]
            assert steps[-1].loss == pytest.approx(expected.loss, rel=1e-5)
            assert steps[-1].gradient_norm == pytest.approx(expected.gradient_norm, rel=1e-5)
        assert (parts.steps, parts.pending) == (2, 0)
        found = four.fetch(parts.trained)
        for key, values in one.fetch(whole.trained).items():
            np.testing.assert_allclose(found[key], values, atol=1e-6)


def test_a_published_adapter_has_the_trainers_bits(ops, stored, tmp_path):
    with ops.workspace() as space:
        trainer = lora_trainer(ops, space, stored("lm"), support.LAYERS["language model"])
        trainer.step(inputs := batch("lm", 0))
        description, held = trainer.publish("tuned"), space.fetch(trainer.trained)
        seen = trainer.step(inputs).reply.outputs["logprobs"]
    assert description["uses"] == [f"lm@{ops.describe('lm')['version']}"]
    files = load_file(ops.get("tuned", tmp_path) / "adapter_model.safetensors")
    layer = "model.layers.1.self_attn.v_proj"
    assert len(files) == 12
    assert np.array_equal(
        files[f"base_model.model.{layer}.lora_B.weight"], held[f"lm/{layer}.weight.lora_b"]
    )
    tokens = {name: inputs[name] for name in ("input_ids", "offsets")}
    count = inputs["offsets"][-1]
    ops.put("returned", tmp_path, base="lm")
    for name in ("tuned", "returned"):
        assert np.array_equal(ops.call(name, tokens).outputs["logprobs"][:count], seen[:count])


@pytest.mark.slow
def test_an_adapter_is_trained_further_as_an_adapter(ops, stored, folders, tmp_path):
    ops.put("first", support.write_adapter(tmp_path, folders["lm"], ["q_proj"]), base=stored("lm"))
    with ops.workspace() as space:
        trainer = Trainer(ops, space, lambda g: language_loss(g, "first"), learning_rate=1e-2)
        assert len(trainer.trained) == 4
        losses = [trainer.step(batch("lm", 0)).loss for _ in range(4)]
        assert trainer.publish("second")["uses"] == ops.describe("first")["uses"]
        tuned = trainer.weights()
    assert losses[-1] < losses[0]
    assert all(np.array_equal(x, tuned[f"first/{key}"]) for key, x in ops.weights("second").items())


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"lora": "query", "train": "2_Dense.*"}])
def test_a_published_text_model_is_like_its_base(ops, stored, tmp_path, options):
    def embed(g):
        return model(g, "emb")["embedding"]

    tokens = pack(ops.tokenize(stored("emb"), TEXTS))
    tokens.pop("token_type_ids")
    with ops.workspace() as space:
        trainer = Trainer(ops, space, lambda g: embed(g)[:, 0], learning_rate=1e-2, **options)
        losses = [trainer.step(tokens).loss for _ in range(2)]
        assert trainer.publish("tuned2")["uses"] == []
        expected = space.run(trainer.graph(embed), tokens).outputs["out"]
    ops.put("again", ops.get("tuned2", tmp_path / "new" / "folder"))
    assert ops.describe("again")["text"] == ops.describe("emb")["text"]
    assert expected[:, 0].mean() < losses[0]
    for name in ("tuned2", "again"):
        assert np.array_equal(ops.call(name, {"text": TEXTS}).outputs["embedding"], expected)


@pytest.mark.slow
def test_the_models_own_dropout_applies_to_steps_alone(ops, stored):
    def loss(g):
        return model(g, "emb", "attention_mask")["embedding"][:, 0]

    tokens = ops.tokenize(stored("emb"), TEXTS)
    tokens.pop("token_type_ids")
    with ops.workspace() as space:
        trainer = Trainer(ops, space, loss, learning_rate=0)
        assert len({trainer.step(tokens).loss for _ in range(3)}) == 3
        plain = space.run(trainer.graph(loss), tokens).outputs["out"]
    assert np.array_equal(plain, ops.call("emb", {"text": TEXTS}).outputs["embedding"][:, 0])


def test_a_run_with_a_head_of_its_own_needs_a_graph_to_be_published(ops, stored):
    def loss(g):
        return model(g, stored("cls"))["logits"] @ g.stored("head")

    with ops.workspace() as space:
        head = {"head": np.ones((3, 1), np.float32)}
        trainer = Trainer(ops, space, loss, new_weights=head, lora="query", learning_rate=1)
        with pytest.raises(InvalidRequestError, match=r"model: expected a function.*'head'"):
            trainer.publish("headed")


def test_packing_keeps_each_rows_tokens():
    mask = np.array([[1, 1, 0], [0, 0, 0], [0, 1, 1]])
    packed = pack({"attention_mask": mask, "ids": np.arange(9).reshape(3, 3) + 1, "y": [7, 8, 9]})
    assert packed["offsets"].tolist() == [0, 2, 2, 4]
    assert packed["ids"].tolist() == [1, 2, 8, 9] + [0] * 12
    assert packed["y"].tolist() == [7, 8, 9]


def _fitted(g):
    return (g.input("x") @ g.stored("w"))[:, 0] - g.input("y")


def _masked(g):
    return g.sum(_fitted(g) ** 2 * g.input("y")) / g.clip(g.sum(g.input("y")), min=1e-9)


def _ignoring(g):
    labels = (g.input("y") > 0).astype("int64") * 101 - 100
    return 2 * g.cross_entropy(g.input("x") @ g.stored("w"), labels)


@pytest.mark.parametrize(
    "loss", [lambda g: _fitted(g) ** 2, lambda g: g.mean(_fitted(g) ** 2) / 2, _masked, _ignoring]
)
def test_batches_of_any_size_count_by_their_items(ops, loss):
    random = np.random.default_rng(0)
    x, y, w = (
        random.normal(size=(7, 3)),
        np.float64([1, 0, 1, 1, 0, 2, 1]),
        random.normal(size=(3, 2)),
    )
    options = {"new_weights": {"w": w}, "learning_rate": 1, "epsilon": 1, "max_norm": None}
    with ops.workspace() as one, ops.workspace() as parts:
        Trainer(ops, one, loss, **options).step({"x": x, "y": y})
        Trainer(ops, parts, loss, accumulate=3, **options).step({"x": x[:2], "y": y[:2]})
        # Another trainer goes on in the middle of the group.
        later, stale = (Trainer(ops, parts, loss, accumulate=3, **options) for _ in range(2))
        assert (later.steps, later.pending) == (0, 1)
        with pytest.warns(UserWarning, match="skipped"):
            later.step({"x": x[2:] * np.nan, "y": y[2:]})
        later.step({"x": x[2:], "y": y[2:]})
        with pytest.raises(VersionConflictError, match="0 steps with 2 pending"):
            stale.step({"x": x[2:], "y": y[2:]})
        assert later.flush().applied
        assert later.flush() is None
        np.testing.assert_allclose(parts["w"], one["w"], rtol=1e-12)
        with pytest.raises(InvalidRequestError, match="accumulate was 3, and is now 1"):
            Trainer(ops, parts, loss, **options)


@pytest.mark.parametrize("kind", ["CausalLM", "Model"])
@pytest.mark.slow
def test_a_published_folders_index_and_config_describe_its_weights(ops, tmp_path, kind):
    """Some tied checkpoints hold their head too, as a copy that training leaves behind."""
    options = {"tie_word_embeddings": True, "architectures": [f"LlamaFor{kind}"]}
    weights = load_file(write_decoder(tmp_path, dtype="bfloat16", **options) / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    write_weights(tmp_path, weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}, 2)
    ops.put("sharded", tmp_path)

    def loss(g):
        return model(g, "sharded")["embedding" if kind == "Model" else "logprobs"]

    with ops.workspace() as space:
        Trainer(ops, space, loss, train="embed_tokens", learning_rate=1).publish("sharded")
    folder = ops.get("sharded", tmp_path / "out")
    ops.delete("sharded")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    shards = {file.name: load_file(file) for file in folder.glob("*.safetensors")}
    assert index["weight_map"] == {name: file for file in shards for name in shards[file]}
    sizes = [array.nbytes for shard in shards.values() for array in shard.values()]
    assert index["metadata"].get("total_size") == sum(sizes)
    assert not json.loads((folder / "config.json").read_text())["tie_word_embeddings"]
