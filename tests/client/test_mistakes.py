"""A mistake in a program gets a message, never a plausible number."""

import numpy as np
import pytest

from opserve_client import Graph, InvalidRequestError, MissingTensorError

X = np.ones(8, "f4")


@pytest.mark.parametrize("wrap", [lambda r: r, lambda r: [r, r], lambda r: [np.ones((2, 8)), r]])
def test_several_outputs_are_not_stacked_into_one_tensor(ops, wrap):
    result = wrap(ops.dropout(X, seed=1))
    graph = Graph()
    with ops.workspace() as workspace:
        for mistake in (
            lambda: ops.mean(result),
            lambda: workspace.update(w=result),
            lambda: graph.mean(result),
            lambda: graph.output(y=graph.dropout(graph.input("x"))),
        ):
            with pytest.raises(InvalidRequestError, match=r"pick \.out or \.mask"):
                mistake()


PLACEHOLDERS = {
    "value": lambda workspace: Graph().input("x"),
    "attr": lambda workspace: Graph().attr("x"),
    "ref": lambda workspace: workspace.ref("x"),
}


@pytest.mark.parametrize("make", PLACEHOLDERS.values(), ids=PLACEHOLDERS)
def test_numpy_and_python_cannot_compute_with_a_placeholder(ops, make):
    with ops.workspace() as workspace:
        held = make(workspace)
    for compute in (
        np.sum,
        np.max,
        np.shape,
        np.asarray,
        lambda v: bool(v == 0),
        lambda v: bool(v != X),
    ):
        with pytest.raises(TypeError, match="no numbers here"):
            compute(held)
    assert held in {held}
    assert held not in (None, "x")
    assert (held or None) is held


def test_a_graphs_comparison_is_neither_true_nor_false():
    graph = Graph()
    with pytest.raises(TypeError, match="no numbers here"):
        bool(graph.less_than(graph.input("loss"), 0.1))


@pytest.mark.parametrize("again", [None, X.copy(), X.tolist()], ids=["none", "array", "list"])
def test_gradients_may_be_asked_for_in_parts(ops, again):
    graph = Graph()
    a, b = graph.input("a"), graph.input("b")
    y = graph.add(a, b)
    graph.output(a=graph.gradients(y, [a], X)[0], b=graph.gradients(y, [b], again)[0])
    for gradient in ops.run(graph, {"a": X, "b": X}).outputs.values():
        np.testing.assert_array_equal(gradient, X)


def test_a_names_last_value_is_sent_and_kept(ops):
    graph = Graph()
    for bias in (1, 2):
        graph.output(y=(y := graph.scale(0, bias=bias)))
        graph.keep("y", y)
    with ops.workspace() as workspace:
        assert workspace.run(graph).outputs["y"] == workspace["y"] == 2


def test_values_are_equal_only_within_one_graph():
    graph = Graph()
    assert graph.stored("w") == graph.stored("w") != Graph().stored("w")


def two_upstreams(graph):
    y = graph.gelu(x := graph.input("x"))
    graph.gradients(y, [x], upstream=X)
    graph.gradients(y, [x], upstream=2 * X)


def stored_gradient(graph):
    w = graph.stored("w")
    graph.stored("w@GRAD")
    graph.gradients(graph.gelu(w), [w])


@pytest.mark.parametrize(
    ("build", "mention"),
    [
        (lambda g: g.add(g.input("w"), g.stored("w")), "w: this name is taken by an input"),
        (lambda g: g.add(g.stored("w"), g.input("w")), "taken by a stored tensor"),
        (lambda g: g.add(g.input("constant:0"), X), "taken by an input"),
        (lambda g: g.add(g.gelu(X), g.stored("gelu:0:out")), "taken by an op's output"),
        (stored_gradient, "w@GRAD: this name is taken"),
        (two_upstreams, "another upstream"),
        (lambda g: g.scale(X, bias=g.input("b")), "bias: expected an attr.*a graph's value"),
        (lambda g: g.sum(X, axis=[g.attr("a")]), "axis: .*whole attribute"),
        (lambda g: g.add(X, g.attr("a")), "add: y: expected a tensor, got a graph's attribute"),
        (lambda g: g.gelu([g.input("a")]), "gelu: x: expected a tensor, got a graph's value"),
        (lambda g: g.gradients(g.gelu(x := g.input("x")), x), r"write \[value\]"),
    ],
)
def test_a_mistake_in_a_graph_is_named_where_it_is_made(build, mention):
    with pytest.raises(InvalidRequestError, match=mention):
        build(Graph())


@pytest.mark.parametrize(
    ("mistake", "mention"),
    [
        (lambda ops: ops.run("model.onnx"), "expected a Graph, got 'model.onnx'"),
        (lambda ops: ops.run(Graph(), X), "inputs: expected a dict"),
        (lambda ops: ops.call("gelu", X), "inputs: expected a dict"),
        (lambda ops: ops.call(Graph(), {}), "op: expected a name, got Graph"),
        (lambda ops: ops.gelu(Graph().input("x")), "x: expected a tensor, got a graph's value"),
        (lambda ops: ops.scale(X, bias=Graph().attr("b")), "bias: .*a graph's attribute"),
        (lambda ops: ops.gelu(ops.call("gelu", {"x": X})), r"pick \.outputs"),
        (lambda ops: ops.sum(np.ma.array([1.0, 100], mask=[0, 1])), "masked elements"),
    ],
)
def test_a_mistake_in_a_call_is_named(ops, mistake, mention):
    with pytest.raises(InvalidRequestError, match=mention):
        mistake(ops)


def test_a_stored_namesake_is_never_read_in_anothers_place(ops):
    graph = Graph()
    graph.output(y=graph.scale(graph.input("x")))
    with ops.workspace() as first, ops.workspace() as second:
        first["x"], second["x"] = 5, 7
        with pytest.raises(InvalidRequestError, match="x: expected a tensor, got None"):
            first.run(graph, {"x": None})
        with pytest.raises(InvalidRequestError, match="a ref of this workspace"):
            first["copy"] = second.ref("x")
        first["copy"] = first.ref("x")
        assert first["copy"] == 5


def test_a_name_that_is_no_string(ops):
    with ops.workspace() as workspace:
        with pytest.raises(InvalidRequestError, match="a string to name a tensor, got 0"):
            workspace[0] = X
        with pytest.raises(MissingTensorError):
            workspace[0]


def test_a_tensor_may_have_the_name_of_a_pandas_index(ops):
    with ops.workspace() as workspace:
        workspace.update({"__index_level_0__": X, "w": X})
        assert sorted(workspace) == ["__index_level_0__", "w"]
        assert workspace["__index_level_0__"].tolist() == [1] * 8
