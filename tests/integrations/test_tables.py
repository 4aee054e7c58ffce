"""Tables from polars and pandas, posted as those libraries write them."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opserve_client.wire.message import ARROW_FILE, ARROW_STREAM

X = np.random.default_rng(0).normal(size=(10, 3))
WEIGHTS = np.arange(6.0).reshape(3, 2)


def post(server, path, table, **options):
    body = io.BytesIO()
    if isinstance(table, pd.DataFrame):
        table.to_feather(body, **options)
    else:
        table.write_ipc_stream(body, **options)
    kind = ARROW_FILE if isinstance(table, pd.DataFrame) else ARROW_STREAM
    return server.http.post(path, content=body.getvalue(), headers={"Content-Type": kind})


def column(reply, name="out"):
    """Read by the library that sent the request."""
    assert reply.status_code == 200, reply.text
    if reply.headers["content-type"] == ARROW_FILE:
        return np.stack(pd.read_feather(io.BytesIO(reply.content))[name])
    return pl.read_ipc_stream(reply.content)[name].to_numpy()


@pytest.mark.parametrize("compression", ["uncompressed", "lz4", "zstd"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(30,), (10, 3), (5, 2, 3)], ids=str)
def test_polars_numbers_and_arrays(server, compression, dtype, shape):
    x = X.reshape(shape).astype(dtype)
    reply = post(server, "/ops/scale?scale=2", pl.DataFrame({"x": x}), compression=compression)
    assert_array_equal(column(reply), 2 * x, strict=True)


def test_polars_lists_after_slicing_and_concatenation(server):
    table = pl.DataFrame({"x": X.tolist()})
    joined = pl.concat([table[7:], table[:0], table[1:3]], rechunk=False)
    assert_array_equal(column(post(server, "/ops/scale", joined)), X[[7, 8, 9, 1, 2]])


def test_polars_masks_and_small_integers(server):
    table = pl.DataFrame({"mask": [True, False, True], "out_grad": [1.0, 2.0, 3.0]})
    assert column(post(server, "/ops/dropout_grad", table), "x_grad").tolist() == [2, 0, 6]
    classes = pl.DataFrame({"x": pl.Series([1, 0], dtype=pl.UInt32)})
    assert column(post(server, "/ops/one_hot?num_classes=2", classes)).tolist() == [[0, 1], [1, 0]]


def test_a_pandas_feather_file_of_several_lz4_batches(server):
    table = pd.DataFrame({"x": list(X), "y": list(X[::-1])})
    options = {"compression": "lz4", "chunksize": 3}
    table.to_feather(written := io.BytesIO(), **options)
    assert pa.ipc.open_file(written.getvalue()).num_record_batches == 4
    assert_array_equal(column(post(server, "/ops/add", table, **options)), X + X[::-1])


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([7, 2, 5]),
        pd.Index(["a", "b", "c"], name="word"),
        pd.Index([0.5, 1.5, 2.5], name="x"),
        pd.date_range("2024-01-01", periods=3, tz="UTC"),
        pd.CategoricalIndex(["a", "b", "a"]),
        pd.MultiIndex.from_arrays([["a", "a", "b"], [1, 2, 1]], names=["group", None]),
    ],
    ids=lambda index: str(index.dtype),
)
def test_a_pandas_index_is_ignored(server, index):
    assert_array_equal(column(post(server, "/ops/scale", pd.DataFrame({"x": X[0]}, index))), X[0])


@pytest.mark.parametrize("library", [pd, pl])
def test_a_null_float_is_nan(server, library):
    reply = post(server, "/ops/scale", library.DataFrame({"x": [1.0, None, 3.0]}))
    assert_array_equal(column(reply), [1, np.nan, 3])
    reply = post(server, "/ops/scale", library.DataFrame({"x": [[1.0, None], [3.0, 4.0]]}))
    assert_array_equal(column(reply), [[1, np.nan], [3, 4]])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pl.DataFrame({"x": [1, None]}), "got a null"),
        (pd.DataFrame({"x": pd.array([1, None], "Int32")}), "got a null"),
        (pl.DataFrame({"x": [[1.0], None]}), "got a null"),
        (pd.DataFrame({"x": [[1.0], [2.0, 3.0]]}), "lists of equal length, got 1 and 2"),
        (pl.DataFrame({"x": ["a"]}), "?inputs.x=column"),
        (pd.DataFrame({"x": pd.Categorical(["a"])}), "expected a column of numbers"),
    ],
)
def test_a_column_that_is_no_tensor_is_refused_by_name(server, table, message):
    problem = post(server, "/ops/cast?dtype=float32", table).json()
    assert (problem["status"], problem["detail"][:9]) == (422, "cast: x: ")
    assert message in problem["detail"]


@pytest.mark.parametrize("library", [pd, pl])
def test_the_query_binds_a_column_and_workspace_weights(server, ops, library):
    others = {"title": [f"a title of some length, number {n}" for n in range(10)], "x": [None] * 10}
    table = library.DataFrame({**others, "größe (m)": X.tolist()})
    with ops.workspace() as workspace:
        workspace["w"] = WEIGHTS
        query = f"workspace={workspace.id}&inputs.y=ref:w&inputs.x="
        assert_allclose(column(post(server, f"/ops/mul?{query}größe (m)", table)), X @ WEIGHTS)
        assert "got 'size'" in post(server, f"/ops/mul?{query}size", table).json()["detail"]


def test_several_outputs_are_columns_and_a_total_is_not_rows(server):
    table = pl.DataFrame({"x": np.ones(8)})
    reply = post(server, "/ops/dropout?seed=42", table)
    assert column(reply, "mask").tolist() == [1, 0, 0, 0, 1, 0, 1, 0]
    assert_array_equal(column(reply), 2 * column(reply, "mask"))
    assert "whole layout" in post(server, "/ops/sum", table).json()["detail"]
