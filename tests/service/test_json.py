import base64
import gzip
import json
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra import numpy as hnp

from tests.support.wire import assert_problem, b64, from_json

HALVE = "/ops/label_smooth_grad?epsilon=0.5"


def halve(server, tensor, **fields):
    return server.http.post(HALVE, json={"inputs": {"out_grad": tensor}, **fields})


def test_the_reply_has_everything_needed_to_replay_the_call(server):
    request = {"inputs": {"x": b64(np.arange(64, dtype="f4"))}, "attrs": {"p": 0.25}}
    response = server.http.post("/ops/dropout", json=request)
    reply = response.json()
    seed = reply["attrs"]["seed"]
    assert 0 <= seed < 2**53
    expected = {"p": 0.25, "is_test": False, "mode": "upscale_in_train", "offset": 0, "axis": None}
    assert reply["attrs"] == {**expected, "seed": seed}
    assert (reply["device"], reply["backend"]) == ("cpu", "llvm")
    assert [part.split(";")[0] for part in response.headers["server-timing"].split(", ")] == [
        "queue",
        "compute",
    ]
    again = server.http.post("/ops/dropout", json={**request, "attrs": reply["attrs"]})
    assert again.json() == reply


@settings(max_examples=40)
@given(hnp.arrays(hnp.floating_dtypes(endianness="<"), hnp.array_shapes(min_dims=0, min_side=0)))
def test_any_array_survives_both_encodings(server, array):
    graph = {"inputs": {"x": b64(array)}, "outputs": ["x"]}
    returned = server.http.post("/graph", json=graph).json()["outputs"]["x"]
    assert returned == b64(array)
    listed = server.http.post("/graph?encoding=list", json=graph).json()["outputs"]["x"]
    if not array.size:
        listed["data"] = []
    again = server.http.post("/graph?encoding=base64", json={**graph, "inputs": {"x": listed}})
    data = base64.b64decode(again.json()["outputs"]["x"]["data"])
    np.testing.assert_array_equal(np.frombuffer(data, array.dtype), array.reshape(-1))


@pytest.mark.parametrize(
    ("tensor", "dtype", "data"),
    [
        (3, "float32", 1.5),
        ("-Infinity", "float32", "-Infinity"),
        ([[2, 4]], "float32", [[1, 2]]),
        ([[], []], "float32", [[], []]),
        ({"data": [2, 4, 6, 8], "shape": [2, 2]}, "float32", [[1, 2], [3, 4]]),
        ({"data": [[2], [4]], "shape": [2, 1], "dtype": "FP64"}, "float64", [[1], [2]]),
        ({"data": [2, "NaN"], "dtype": "bf16", "shape": None}, "bfloat16", [1, "NaN"]),
        ({"data": [2, 4], "shape": [2.0, 1.0]}, "float32", [[1], [2]]),
        ({"data": [65504], "dtype": "Float16"}, "float16", [32752]),
    ],
)
def test_list_forms(server, tensor, dtype, data):
    result = halve(server, tensor).json()["outputs"]["label_grad"]
    assert (result["dtype"], result["data"]) == (dtype, data)


def test_a_bare_list_takes_the_dtype_that_the_op_needs(server):
    inputs = {"mask": [True, 0, 2.0], "out_grad": b64(np.ones(3, "f2"))}
    reply = server.http.post("/ops/dropout_grad", json={"inputs": inputs}).json()
    assert reply["outputs"]["x_grad"] == b64(np.array([2, 0, 2], "f2"))
    inputs = {"x": [0.1], "y": {"dtype": "float64", "data": [0.2]}}
    reply = server.http.post("/ops/add", json={"inputs": inputs}).json()
    assert reply["outputs"]["out"]["data"] == [0.1 + 0.2]


LARGE = np.random.default_rng(0).standard_normal(200_001).astype("f4")
LARGE_TEXT = json.dumps({"inputs": {"out_grad": b64(LARGE)}})
WRAPPED = {**b64(LARGE), "data": base64.encodebytes(LARGE.tobytes()).decode()}
SPELLINGS = {
    "plain": (LARGE_TEXT.encode(), {}),
    "byte-order mark": (LARGE_TEXT.encode("utf-8-sig"), {}),
    "indented, CRLF": (json.dumps(json.loads(LARGE_TEXT), indent=2).replace("\n", "\r\n"), {}),
    "escaped slashes": (LARGE_TEXT.replace("/", "\\/"), {}),
    "wrapped base64": (json.dumps({"inputs": {"out_grad": WRAPPED}}), {}),
    "raw line breaks": (json.dumps({"inputs": {"out_grad": WRAPPED}}).replace("\\n", "\r\n"), {}),
    "curl's form type": (LARGE_TEXT, {"content-type": "application/x-www-form-urlencoded"}),
    "charset": (LARGE_TEXT, {"content-type": "Application/JSON; charset=UTF-8"}),
    "gzip": (gzip.compress(LARGE_TEXT.encode(), 1), {"content-encoding": "gzip"}),
    "deflate": (zlib.compress(LARGE_TEXT.encode(), 1), {"content-encoding": "deflate"}),
    "chunked": ([LARGE_TEXT[:70_000].encode(), LARGE_TEXT[70_000:].encode()], {}),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_a_body_gives_the_same_result(server, spelling):
    content, headers = SPELLINGS[spelling]
    response = server.http.post(HALVE, content=content, headers=headers)
    assert np.array_equal(from_json(response.json()["outputs"]["label_grad"]), LARGE / 2)


def test_bare_words_for_non_finite_values(server):
    response = server.http.post(HALVE, content='{"inputs": {"out_grad": [NaN, -Infinity]}}')
    assert response.json()["outputs"]["label_grad"]["data"] == ["NaN", "-Infinity"]


@pytest.mark.parametrize(
    ("tensor", "mention"),
    [
        (None, "null"),
        ([1, None], "null"),
        ([[1, 2], [3]], "ragged"),
        ([1, [2]], "ragged"),
        ([[1], 2], "ragged"),
        (["1"], "'1'"),
        ([True], "boolean"),
        ([1e39], "overflows"),
        ([10**400], "overflows"),
        ({"dtype": "float16", "data": [70000]}, "overflows"),
        ({"dtype": "int32", "data": [1.5]}, "whole numbers"),
        ({"dtype": "uint8", "data": [256]}, "whole numbers"),
        ({"dtype": "int64", "data": [1]}, "got int64"),
        ({"dtype": "complex64", "data": [1]}, "complex64"),
        ({"data": [1, 2, 3], "shape": [2]}, "expected 2 numbers"),
        ({"data": [[1, 2, 3]], "shape": [3, 1]}, "[1, 3]"),
        ({"data": [], "shape": [-1]}, "whole sizes"),
        ({"data": [], "shape": [0, 2**40, 2**40]}, "elements"),
        ({"data": [1], "shape": [1] * 17}, "rank"),
        (json.loads("[" * 40 + "1" + "]" * 40), "rank"),
        ({"values": [1]}, "values"),
        ({"data": "AAAAAA=="}, "dtype"),
        ({"dtype": "float32", "shape": [2], "data": "AAAAAA=="}, "expected 8 bytes"),
        ({"dtype": "float32", "shape": [10**15], "data": "AAAAAA=="}, "got 4"),
        ({"dtype": "float32", "shape": [1], "data": "AA!AAA=="}, "base64"),
        ({"dtype": "float32", "shape": [1], "data": "AAAAAAAA"}, "got 6"),
        ({"dtype": "float32", "shape": [1], "data": "éééé"}, "base64"),
        ({"ref": "w"}, "workspace"),
    ],
    ids=lambda value: json.dumps(value)[:40],
)
def test_a_wrong_tensor_is_named(server, tensor, mention):
    response = halve(server, tensor)
    assert_problem(response, 422, "invalid_request", "label_smooth_grad: out_grad", mention)


def test_a_literal_that_overflows_a_double_is_not_infinity(server):
    response = server.http.post(HALVE, content='{"inputs": {"out_grad": [1e999]}}')
    assert_problem(response, 422, "invalid_request", "overflows")


@pytest.mark.parametrize(
    "content",
    [b"", b"{", b'{"inputs": {"x": [1,]}}', b"\xff\xfe{\x00}\x00", b"[" * 100_000, b"{} {}"],
    ids=lambda content: repr(content[:12]),
)
def test_what_is_not_json_is_a_400(server, content):
    assert_problem(server.http.post("/ops/gelu", content=content), 400, "malformed_body", "gelu")


@pytest.mark.parametrize(
    "content",
    [b"not gzip", gzip.compress(b"{}", mtime=0)[:-4], gzip.compress(b"{}", mtime=0) + b"x"],
)
def test_damaged_compression_is_a_400(server, content):
    response = server.http.post("/ops/gelu", content=content, headers={"content-encoding": "gzip"})
    assert_problem(response, 400, "malformed_body", "gzip")
