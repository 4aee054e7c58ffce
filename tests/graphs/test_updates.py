"""Results that are written over the inputs that they replace."""

import random

import numpy as np
import pytest

from opserve_kernels import OpError
from opserve_kernels.compiler import updates
from opserve_kernels.dtypes import spec_of
from opserve_kernels.execute import NEVER, Binding, InPlace
from opserve_kernels.graph.lower import lower
from tests.graphs.random_graphs import RandomGraph
from tests.graphs.support import OPS, backend, flat, node, parsed, run_graph
from tests.ops.accuracy import FLOATS, assert_same_bits

SIDE = 600
_random = np.random.default_rng(0)
GIVEN = {name: _random.standard_normal((SIDE, SIDE), np.float32) for name in "abx"}
GIVEN |= {"yes": np.array(True), "no": np.array(False), "index": np.array([SIDE])}


class Update:
    """One run, on copies of the inputs. `keep` has each input's replacement."""

    def __init__(self, nodes, keep, outputs=(), given=GIVEN, backward=None, **fields):
        graph, self._attrs = parsed(nodes, dict.fromkeys([*outputs, *keep.values()]), backward)
        replaces = tuple((new, old) for old, new in keep.items() if new not in outputs)
        specs = {name: spec_of(array) for name, array in given.items()}
        program = lower(OPS, graph._replace(replaces=replaces, **fields), self._attrs, specs)
        self.binding = Binding(backend("llvm", 2).compile(program), {})
        self.plan, self._keep, self.commits = self.binding.executable.plan, keep, 0
        self.inputs = {name: array.copy() for name, array in given.items()}
        self.outputs = {
            n: np.empty(program.results[n].shape, program.results[n].dtype) for n in outputs
        }
        self._expected = lambda: run_graph(backend("llvm", 1), nodes, given, graph.wanted, backward)

    def steps(self, unshared=None, condition=None, pause=NEVER):
        def count():
            self.commits += 1

        inputs, keep = flat(self.inputs), set(self._keep.values())
        in_place = InPlace(inputs if unshared is None else unshared, condition, count)
        self.kept = yield from self.binding.run(
            self._attrs, inputs, flat(self.outputs), pause, inputs, keep, None, in_place
        )

    def overwritten(self, unshared=None):
        """Run it, check every result against a run that copies, and name the inputs it took."""
        before, expected = {name: x.copy() for name, x in self.inputs.items()}, self._expected()
        list(self.steps(unshared))
        kept = {name: array.reshape(expected[name].shape) for name, array in self.kept.items()}
        assert_same_bits(kept | self.outputs, expected)
        taken = {
            old
            for old, new in self._keep.items()
            if new not in before and np.shares_memory(self.inputs[old], kept[new])
        }
        others = before.keys() - taken
        assert_same_bits({n: self.inputs[n] for n in others}, {n: before[n] for n in others})
        return taken


ADD = [node("add", "a x", "a1"), node("multiply", "b a", "b1")]
BOTH = {"a": "a1", "b": "b1"}


@pytest.mark.parametrize(
    ("nodes", "keep", "outputs", "taken"),
    [
        pytest.param(ADD, BOTH, [], "ab", id="each reads the other"),
        pytest.param([*ADD, node("matmul", "a b", "y")], BOTH, ["y"], "ab", id="a later reader"),
        pytest.param(ADD, BOTH, ["a"], "b", id="the old value is returned"),
        pytest.param(ADD, BOTH, ["a1"], "b", id="the new value is returned"),
        pytest.param(ADD, {**BOTH, "x": "a"}, [], "b", id="the old value is kept"),
        pytest.param([*ADD, node("sum", "a1", "y")], BOTH, ["y"], "b", id="an output needs it"),
        pytest.param(
            [node("transpose", "a", "t", perm=[1, 0]), node("add", "a t", "a1"), ADD[1]],
            BOTH,
            [],
            "b",
            id="it reads other elements",
        ),
        pytest.param([node("matmul", "a x", "a1"), ADD[1]], BOTH, [], "b", id="a product"),
        pytest.param(
            [node("cast", "a", "a1", dtype="float64"), ADD[1]], BOTH, [], "b", id="a cast"
        ),
    ],
)
def test_an_input_is_overwritten_only_when_nothing_needs_it(nodes, keep, outputs, taken):
    assert Update(nodes, keep, outputs).overwritten() == set(taken)


def test_an_input_that_is_shared_is_copied_by_the_same_plan():
    assert Update(ADD, BOTH).overwritten(unshared=["b"]) == {"b"}


def test_a_gradient_does_not_take_the_memory_that_its_weight_is_still_in():
    nodes = [node("matmul", "x a", "grad"), node("add", "b grad", "b1"), node("add", "a b1", "a1")]
    assert Update(nodes, BOTH).overwritten() == {"a", "b"}


def test_an_update_that_would_hold_as_much_as_it_saves_is_not_put_off():
    nodes = [node("matmul", "x b", "p"), node("add", "a p", "a1")]
    assert Update(nodes, {"a": "a1"}).plan.first_update is None


def test_small_tensors_are_copied():
    small = {name: GIVEN[name][:8] for name in "abx"}
    assert Update(ADD, BOTH, given=small).overwritten() == set()


@pytest.mark.parametrize(("condition", "commits"), [("no", 0), ("yes", 1)])
def test_a_false_condition_writes_no_input_and_still_gives_the_outputs(condition, commits):
    update = Update([*ADD, node("matmul", "a b", "y")], BOTH, ["y", condition])
    list(update.steps(condition=condition))
    assert update.commits == commits
    assert np.array_equal(update.inputs["a"], GIVEN["a"] + commits * GIVEN["x"])
    np.testing.assert_allclose(update.outputs["y"], GIVEN["a"] @ GIVEN["b"], atol=1e-3)


def test_a_failed_check_writes_no_input_even_if_it_comes_last_in_the_graph():
    update = Update([*ADD, node("gather", "x index", "y")], BOTH, ["y"])
    assert len(update.plan.overwrites) == 2
    with pytest.raises(OpError, match=f"got {SIDE}"):
        list(update.steps())
    assert_same_bits(update.inputs, GIVEN)


def test_a_run_that_is_stopped_before_it_commits_writes_no_input():
    update = Update([*ADD, node("matmul", "a b", "y")], BOTH, ["y"])
    steps = update.steps(pause=np.ones(1, np.uint8))
    next(steps)
    steps.close()
    assert (len(update.plan.overwrites), update.commits) == (2, 0)
    assert_same_bits(update.inputs, GIVEN)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 3)) for seed in range(30)]
)
def test_random_updates_give_the_same_bits(seed, monkeypatch):
    """Each leaf takes a step with momentum, or becomes any value of its shape."""
    monkeypatch.setattr(updates, "LEAST_SAVED_BYTES", 0)
    graph = RandomGraph(900 + seed, FLOATS[seed % 4], 4 + seed % 8, backend("llvm", 1))
    choose, nodes, given = random.Random(seed).choice, list(graph.nodes), dict(graph.inputs)
    # This update alone saves more than the others can cost, so the plan is always in place.
    given["large"], keep = np.ones(1 << 21, np.float32), {"large": "large.new"}
    nodes.append(node("add", "large large", "large.new"))
    for leaf in graph.leaves:
        alike = [name for name, x in graph.values.items() if spec_of(x) == spec_of(given[leaf])]
        given[f"{leaf}.m"] = given[leaf][...] * 2
        nodes.append(node("add", f"{leaf}.m {leaf}@GRAD", f"{leaf}.m1"))
        nodes.append(node("subtract", f"{choose(alike)} {leaf}.m1", f"{leaf}.new"))
        keep |= {f"{leaf}.m": f"{leaf}.m1", leaf: choose([f"{leaf}.new"] * 2 + [choose(alike)])}
    given = {name: np.asarray(array) for name, array in given.items()}
    update = Update(nodes, keep, graph.sample_of_values(), given, graph.total)
    assert "large" in update.overwritten()
