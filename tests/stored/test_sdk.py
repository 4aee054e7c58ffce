import asyncio

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

from opserve_client import AsyncClient, Client, Graph, InvalidRequestError, VersionConflictError
from tests.stored.support import B, W, X, dense, dense_gradients, dense_onnx, stored_names

pytestmark = pytest.mark.usefixtures("clean")


def dense_of(weight):
    """`weight(graph, name)` gives each weight."""
    g = Graph()
    g.output(y=g.relu(g.add(g.matmul(g.input("x"), weight(g, "w")), weight(g, "b"))))
    return g


def with_constants():
    return dense_of(lambda _, name: {"w": W, "b": B}[name])


def save_with_external_data(folder):
    onnx.save(
        dense_onnx(),
        folder / "model.onnx",
        save_as_external_data=True,
        location="model.data",
        size_threshold=0,
    )
    return folder / "model.onnx"


@pytest.mark.parametrize("format", ["arrow", "json"])
def test_a_graph_is_stored_called_and_deleted(server, format):
    with Client(server.url, format=format) as ops:
        pinned = f"dense@{ops.put('dense', with_constants())['version']}"
        assert_array_equal(ops.call(pinned, {"x": X}).outputs["y"], dense(), strict=True)
        ops.delete("dense")
        with pytest.raises(InvalidRequestError, match="dense"):
            ops.call("dense", {"x": X})


def test_a_weight_is_tuned_in_a_workspace_and_published(ops):
    with ops.workspace() as space:
        space.update(w=W, b=B)
        version = space.put("dense", dense_of(Graph.stored))["version"]
    step = Graph()
    w = step.stored("tuned")
    y = step.call(f"dense@{version}", {"x": step.input("x"), "w": w})["y"]
    (slope,) = step.gradients(y, [w])
    step.keep("tuned", step.subtract(w, step.scale(slope, scale=0.25)))
    published = Graph()
    given = {"x": published.input("x"), "w": published.stored("tuned")}
    published.output(y=published.call("dense", given)["y"])
    with ops.workspace() as space:
        space["tuned"] = ops.ref("dense", "w")
        space.run(step, {"x": X})
        assert space.put("tuned", published)["weights"].keys() == {"tuned"}

        ops.put("dense", with_constants())
        with pytest.raises(VersionConflictError) as conflict:
            space.put(f"dense@{version}", published)
        assert (conflict.value.op, conflict.value.version, space.version) == (
            "dense",
            version + 1,
            2,
        )
    expected = W - 0.25 * dense_gradients()["w"]
    assert_array_equal(ops.weights("tuned")["tuned"], expected)
    assert_array_equal(ops.call("tuned", {"x": X}).outputs["y"], dense(w=expected))


@pytest.mark.slow
def test_external_data_is_sent_from_a_cache_of_links(ops, tmp_path):
    """The Hugging Face cache keeps each file as a link into another folder."""
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    save_with_external_data(tmp_path / "blobs")
    for number, blob in enumerate(sorted((tmp_path / "blobs").iterdir())):
        (tmp_path / "snapshot" / blob.name).symlink_to(blob.rename(blob.with_name(str(number))))
    ops.put("dense", tmp_path / "snapshot/model.onnx")
    assert_array_equal(ops.call("dense", {"x": X}).outputs["y"], dense(), strict=True)


def test_external_data_that_is_missing_or_elsewhere_is_named(ops, tmp_path):
    file = save_with_external_data(tmp_path)
    (tmp_path / "model.data").write_bytes(b"short")
    with pytest.raises(InvalidRequestError, match=r"in model\.data, which has 5"):
        ops.put("dense", file)
    (tmp_path / "model.data").unlink()
    with pytest.raises(InvalidRequestError, match=r"model\.data, which is missing"):
        ops.put("dense", file)
    file.write_bytes(file.read_bytes().replace(b"model.data", b"../el.data"))
    with pytest.raises(InvalidRequestError, match="expected its data in the model's folder"):
        ops.put("dense", file)


def test_the_async_client_does_the_same(server):
    async def story():
        async with AsyncClient(server.url) as ops, await ops.workspace() as space:
            await ops.put("dense", dense_onnx().SerializeToString())
            await space.update(w=-W, b=ops.ref("dense", "b"))
            await space.put("flipped", dense_of(Graph.stored))
            await ops.delete("dense")
            await ops.put("flipped", with_constants())
            assert await ops.rollback("flipped") == await ops.describe("flipped")
            assert_array_equal((await ops.weights("flipped", ["b"]))["b"], B)
            return (await ops.call("flipped", {"x": X})).outputs["y"]

    assert_array_equal(asyncio.run(story()), dense(w=-W))
    assert stored_names(server) == ["flipped"]


def test_mistakes_are_explained(ops):
    keeps, varies = with_constants(), Graph()
    keeps.keep("last", keeps.input("x"))
    varies.output(y=varies.scale(varies.input("x"), scale=varies.attr("gain")))
    for name, source, mention in [
        ("m", keeps, "keeps nothing"),
        ("m", varies, "gain"),
        ("m", dense_of(Graph.stored), "workspace tensor"),
        ("m", np.zeros(2), "expected a path"),
        ("gelu", with_constants(), "built-in"),
    ]:
        with pytest.raises(InvalidRequestError, match=mention):
            ops.put(name, source)
    with pytest.raises(TypeError, match="by name"):
        _, _ = keeps.call("dense", {"x": X})


def test_a_weight_with_a_comma_in_its_name_is_read(server, ops):
    graph = {"inputs": {"a,b": [1], "a": [2], "b": [3]}, "outputs": ["a,b", "a", "b"]}
    server.http.put("/ops/commas", json=graph).raise_for_status()
    assert {n: w.tolist() for n, w in ops.weights("commas", ["a,b"]).items()} == {"a,b": [1]}
    ops.delete("commas")
