"""What a step computes, and when it changes nothing."""

import ml_dtypes
import numpy as np
import pytest

from opserve_client import (
    Client,
    InvalidRequestError,
    NotANumberError,
    Trainer,
    VersionConflictError,
    warmup_then_decay,
)
from tests.support.proxy import Proxy
from tests.training.support import (
    BATCHES,
    FIRST,
    SMALL,
    bits,
    loss,
    losses,
    settings_of,
    trainer_in,
)


def weighted_sum(g):
    """Its gradient is the input."""
    return g.sum(g.stored("w") * g.input("slope"))


def test_twenty_steps_follow_pytorchs_in_one_request_each(server, ops, space):
    assert min(SMALL["norms"]) < SMALL["max_norm"] < max(SMALL["norms"])
    trainer = trainer_in(ops, space, **settings_of(SMALL))
    before = server.metric("opserve_requests_total", route="/graph")
    steps = [trainer.step(batch) for batch in BATCHES]
    assert server.metric("opserve_requests_total", route="/graph") - before == trainer.steps == 20
    # PyTorch adds 1e-6 to the norm that it clips by.
    np.testing.assert_allclose([step.loss for step in steps], SMALL["losses"], rtol=1e-5)
    np.testing.assert_allclose([step.gradient_norm for step in steps], SMALL["norms"], rtol=1e-5)
    weights = {name.removeprefix("mlp/"): w for name, w in trainer.weights().items()}
    assert weights.keys() == SMALL["last"].keys()
    for name, expected in SMALL["last"].items():
        np.testing.assert_allclose(weights[name], expected, atol=1e-5)
    assert bits(ops.weights("mlp")) == bits({n: w for n, w in FIRST.items() if n != "head"})


def test_the_schedule_rises_and_falls_in_straight_lines():
    rate = warmup_then_decay(8, 6, warmup=2)
    assert [rate(done) for done in range(8)] == [4, 8, 8, 6, 4, 2, 0, 0]
    assert warmup_then_decay(8, 4)(0) == 8
    with pytest.raises(InvalidRequestError, match="warmup"):
        warmup_then_decay(8, 4, warmup=4)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_batch_that_is_not_finite_changes_nothing_and_is_reported(ops, space, poison):
    bad = {**BATCHES[1], "x": BATCHES[1]["x"].copy()}
    bad["x"][2, 3] = poison
    trainer = trainer_in(ops, space, **settings_of(SMALL))
    trainer.step(BATCHES[0])
    before, version = bits(space.fetch()), space.version
    with pytest.warns(UserWarning, match="a batch was skipped: its loss is nan"):
        step = trainer.step(bad)
    assert (step.applied, trainer.steps, space.describe()["version"]) == (False, 1, version)
    with pytest.raises(NotANumberError, match=r"support\.py:\d+: node 0 \(mlp"):
        trainer.step(bad, check_nan=True)
    assert bits(space.fetch()) == before
    np.testing.assert_allclose(losses(trainer, BATCHES[1:4]), SMALL["losses"][1:4], rtol=1e-5)


@pytest.mark.parametrize("max_norm", [1, None])
def test_a_finite_loss_with_an_infinite_gradient_is_skipped(ops, space, max_norm):
    space["w"] = np.float32([0, 4])
    trainer = Trainer(
        ops, space, lambda g: g.sqrt(g.stored("w")), learning_rate=1, max_norm=max_norm
    )
    with pytest.warns(UserWarning, match="norm inf"):
        step = trainer.step()
    assert (step.applied, step.loss, space["w"].tolist()) == (False, 1, [0, 4])


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(np.float16, 2.0**13), (ml_dtypes.bfloat16, 2.0**100), (np.float32, 2.0**100)],
)
def test_clipping_survives_a_gradient_whose_square_overflows(ops, space, dtype, size):
    space["w"] = np.zeros(2, dtype)
    trainer = Trainer(ops, space, weighted_sum, learning_rate=0.25, max_norm=1, beta1=0)
    step = trainer.step({"slope": np.array([3 * size, -4 * size], dtype)})
    assert (step.applied, step.gradient_norm) == (True, 5 * size)
    np.testing.assert_allclose(space["w.moment1"], [0.6, -0.8], rtol=1e-6)
    assert space["w"].dtype == dtype
    np.testing.assert_allclose(space["w"].astype(float), [-0.25, 0.25], rtol=1e-6)


def test_updates_too_small_for_16_bits_add_up(ops, space):
    space["w"] = np.float16([1])
    trainer = Trainer(ops, space, weighted_sum, learning_rate=2**-13, weight_decay=0)
    losses(trainer, [{"slope": np.float16([1])}] * 8)
    assert space["w"].tolist() == [1 - 2**-10]


def test_a_zero_gradient_leaves_only_the_decay(ops, space):
    space.update(w=np.float32([4]), w_bias=np.float32([4]))

    def flat(g):
        return (g.stored("w") + g.stored("w_bias")) * 0

    trainer = Trainer(ops, space, flat, learning_rate=0.5, weight_decay=0.5, no_decay="*_bias")
    assert trainer.step().applied
    assert {name: w.item() for name, w in trainer.weights().items()} == {"w": 3, "w_bias": 4}


def test_a_loss_may_have_outputs_attributes_and_tensors_that_it_keeps(ops, space):
    def counting(g):
        g.keep("total", total := g.stored("total") + g.sum(g.input("x")))
        g.output(total=total)
        return g.scale(loss(g), scale=g.attr("scale"))

    space["total"] = np.array(1.0)
    trainer = trainer_in(ops, space, counting)
    step = trainer.step(BATCHES[0], {"scale": 2})
    assert step.loss == pytest.approx(2 * SMALL["losses"][0])
    assert step.reply.outputs == {"total": pytest.approx(1 + BATCHES[0]["x"].sum())}
    assert "total" not in trainer.weights()


def test_each_step_and_node_has_a_mask_of_its_own_that_the_seed_fixes(ops, space):
    def masks(seed):
        def dropped(g):
            first, second = (g.dropout(g.stored("w"), p=0.5) for _ in range(2))
            g.output(first=first.mask, second=second.mask)
            return first.out + second.out

        with ops.workspace() as own:
            own["w"] = np.ones(64, np.float32)
            trainer = Trainer(ops, own, dropped, learning_rate=0, seed=seed)
            return [m.tobytes() for _ in range(3) for m in trainer.step().reply.outputs.values()]

    assert masks(1) == masks(1)
    assert len({*masks(1), *masks(2)}) == 12


def test_a_step_whose_reply_is_lost_is_applied_once(server, space):
    proxy = Proxy(server)
    with Client(proxy.url) as flaky:
        trainer = trainer_in(flaky, flaky.open_workspace(space.id), **settings_of(SMALL))
        found = []
        for batch, fault in zip(BATCHES, ["lose reply", "lose request", None], strict=False):
            proxy.faults.append(fault)
            found.append(trainer.step(batch).loss)
    proxy.close()
    np.testing.assert_allclose(found, SMALL["losses"][:3], rtol=1e-5)


def test_a_wrong_batch_is_refused_in_the_users_own_terms(ops, space):
    trainer = trainer_in(ops, space)
    with pytest.raises(InvalidRequestError, match=r"expected \['labels', 'x'\] .* got \['x'\]"):
        trainer.step({"x": BATCHES[0]["x"]})
    with pytest.raises(InvalidRequestError, match=r"^support\.py:\d+: .*label: .*got 7"):
        trainer.step({**BATCHES[0], "labels": [7] * 5})
    as_lists = {name: array.tolist() for name, array in BATCHES[0].items()}
    assert trainer.step(as_lists).loss == pytest.approx(SMALL["losses"][0], rel=1e-12)


def test_two_trainers_cannot_take_the_same_step(ops, space):
    first, second = trainer_in(ops, space), trainer_in(ops, ops.open_workspace(space.id))
    first.step(BATCHES[0])
    with pytest.raises(VersionConflictError, match="has had 1 steps and this trainer expected 0"):
        second.step(BATCHES[0])
    assert second.steps == 1
    assert second.step(BATCHES[1]).applied


@pytest.mark.parametrize(
    ("options", "mention"),
    [
        ({"train": "tow"}, r"train: expected a name or pattern .*'two'.*got 'tow'"),
        ({"freeze": ["one", "three*"]}, r"freeze: .*got 'three\*'"),
        ({"no_decay": "one", "train": "two"}, "no_decay: .*weights that are trained"),
        ({"lora": "one.bias"}, "lora: .*matrices"),
        ({"train": [3]}, "train: expected names or patterns"),
        ({"new_weights": {}}, "head: expected it in new_weights or in the workspace"),
        ({"new_weights": {"haed": [1.0]}}, "new_weights: .*got 'haed'"),
        ({"new_weights": {"head": np.ones(2, int)}}, "expected an array of floats"),
        ({"learning_rate": -1}, "learning_rate"),
        ({"learning_rate": lambda done: np.nan}, "learning_rate"),
        ({"beta2": 1}, "beta2"),
        ({"max_norm": 0}, "max_norm"),
        ({"lora_rank": 0}, "lora_rank"),
        ({"loss": lambda g: None}, "loss: expected the function to return"),
        ({"loss": lambda g: g.input("x"), "new_weights": {}}, "float weights that the loss uses"),
        ({"loss": lambda g: g.input("x"), "new_weights": {}, "train": ()}, "at least one weight"),
        ({"loss": lambda g: g.keep_if(g.input("x")) or loss(g)}, "keep_if"),
        ({"loss": lambda g: g.keep("mlp/two", g.input("x")) or loss(g)}, "the trainer updates"),
    ],
)
def test_a_wrong_setting_is_refused_before_anything_is_stored(ops, space, options, mention):
    with pytest.raises(InvalidRequestError, match=mention):
        trainer_in(ops, space, **options)
    assert not space
