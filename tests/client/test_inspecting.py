"""Printing a graph, asking for its shapes, and finding its mistakes, its NaNs and its time."""

import asyncio
import inspect
import time

import numpy as np
import pytest

from opserve_client import AsyncClient, Client, Graph, InvalidRequestError, NotANumberError, Profile
from opserve_client._profiles import Kernel

X = np.float32([[1, -2, 3], [4, 5, 6]])


def here():
    return f"test_inspecting.py:{inspect.currentframe().f_back.f_lineno}"


def without_comments(printed):
    return [line.partition("#")[0].rstrip() for line in str(printed).splitlines()]


def layer():
    g = Graph()
    w = g.stored("w")
    dropped = g.dropout(g.input("x") @ w + np.float32([1, 2]), p=g.attr("p"))
    g.keep("w", g.gradients(dropped.out, [w])[0])
    g.output(y=g.gelu(dropped.out, approximate=True))
    return g


def test_printing_a_graph_lists_its_nodes_and_their_lines():
    assert without_comments(layer()) == [
        "stored w",
        "input x",
        "%0 = matmul(x, w)",
        "%1 = add(%0, <float32 [2]>)",
        "%2.out, %2.mask = dropout(%1, p=attr('p'))",
        "%3 = gelu(%2.out, approximate=True)",
        "gradients of %2.out",
        "keep w = gradient(w)",
        "output y = %3",
    ]
    g = Graph()
    _, line = g.input("two\nlines").T, here()
    assert str(g).endswith(f"# {line}")
    assert len(str(g).splitlines()) == 2


@pytest.mark.parametrize("format", ["arrow", "json"])
def test_shapes_are_found_without_a_run(server, format):
    with Client(server.url, format=format) as ops, ops.workspace() as space:
        space["w"] = np.ones((3, 2), np.float32)
        shapes = space.shapes(layer(), {"x": X[:1]}, {"p": 0.5})
        assert space.describe()["version"] == 1
    assert shapes["y"] == (np.float32, (1, 2))
    assert "%0: float32 [1, 2] = matmul(x, w)" in without_comments(shapes)


def test_shapes_are_indexed_by_value_or_by_output(server, ops):
    g = Graph()
    x = g.input("x")
    picked = x[np.array([7, 8, 9])]  # out of range, which only a run would find
    (slope,), is_large = g.gradients(picked, [x]), picked[0] == 1
    g.output(is_large=is_large)
    shapes = ops.shapes(g, {"x": X})
    assert [shapes[value].shape for value in (x, picked, slope)] == [(2, 3), (3, 3), (2, 3)]
    assert shapes[is_large] == shapes["is_large"] == (np.bool_, (3,))

    async def awaited():
        async with AsyncClient(server.url) as client:
            return await client.shapes(g, {"x": X})

    assert asyncio.run(awaited()) == shapes


@pytest.mark.parametrize(
    "mistake",
    [
        lambda g, x: (x @ x, here()),
        lambda g, x: (x[5], here()),
        lambda g, x: (x.reshape(5), here()),
        lambda g, x: (x == X.T, here()),
        lambda g, x: (g.softmax(x, axis=7), here()),
        lambda g, x: (g.dropout(x, p=7).out, here()),
        lambda g, x: (g.call("no_such_op", {"x": x})["out"], here()),
        lambda g, x: (x[np.array([7])], here()),  # found only as it runs
    ],
)
def test_an_error_names_the_users_line(ops, mistake):
    g = Graph()
    value, line = mistake(g, g.relu(g.input("x")))
    g.output(out=value)
    with pytest.raises(InvalidRequestError, match=rf"^{line}: node 1\b"):
        ops.run(g, {"x": X})


def test_check_nan_names_the_first_line_that_makes_one(ops):
    g = Graph()
    root, line = g.sqrt(g.input("x") + 1), here()
    g.output(out=g.log(root - 9))
    assert np.isnan(ops.run(g, {"x": X}).outputs["out"]).all()
    with pytest.raises(NotANumberError, match=rf"^{line}: node 2 \(sqrt\).*at \[0, 1\]"):
        ops.run(g, {"x": X}, check_nan=True)


def test_a_reply_has_the_services_timings_and_a_profile_if_asked(ops):
    g = Graph()
    x = g.input("x")
    product, line = x @ x.T, here()
    g.output(out=product)
    plain, started = ops.run(g, {"x": X}), time.perf_counter()
    reply = ops.run(g, {"x": X}, profile=True)
    waited = (time.perf_counter() - started) * 1000
    assert plain.profile is None
    assert plain.timings.keys() == reply.timings.keys() == {"queue", "compute"}
    (kernel,) = reply.profile
    assert (kernel.kind, kernel.nodes) == ("product", [f"{line}: node 1 (matmul)"])
    assert 0 < kernel.ms <= reply.timings["compute"] <= waited
    assert str(reply.profile).endswith(kernel.nodes[0])


def test_a_profile_prints_as_a_table_with_the_slowest_first():
    inside = [f"a.py:1: node 0 (model): {name}" for name in "wxyz"]
    kernels = [(["b"], "map", 1), (inside, "product", 5), (["b"], "map", 2), (["c"], "map", 2)]
    assert Profile(Kernel(*each) for each in kernels).table(rows=2).splitlines() == [
        "        ms   share  kernels  kind       nodes",
        "    10.000  100.0%        4  all",
        "     5.000   50.0%        3  map",
        "     5.000   50.0%        1  product",
        "",
        "     5.000   50.0%        1  product    a.py:1: node 0 (model): w, x, y and 1 more",
        "     3.000   30.0%        2  map        b",
        "     2.000   20.0%        1  the rest",
    ]
    assert "all" in str(Profile())
