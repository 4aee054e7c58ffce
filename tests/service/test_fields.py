"""A request's fields and attributes, in the body and in the query."""

import pytest

from tests.support.wire import FILE, STREAM, assert_problem

X = {"inputs": {"x": [[1, 2], [3, 4]]}}


def test_the_query_carries_attributes_and_fields(server):
    query = "p=0&seed=18446744073709551615&axis=0,-1&outputs=Out,mask&device=CPU&timeout=5"
    reply = server.http.post(f"/ops/dropout?{query}", json=X).json()
    assert list(reply["outputs"]) == ["Out", "mask"]
    assert reply["outputs"]["Out"]["data"] == X["inputs"]["x"]
    assert (reply["attrs"]["seed"], reply["attrs"]["axis"]) == (2**64 - 1, [0, -1])


def test_the_same_value_may_come_twice(server):
    request = {**X, "attrs": {"p": 0.5, "dropout_prob": 0.5}, "outputs": ["out"], "workspace": None}
    assert server.http.post("/ops/dropout?p=0.50&outputs=out", json=request).status_code == 200


@pytest.mark.parametrize(
    ("query", "fields", "mentions"),
    [
        ("p=0.1", {"attrs": {"p": 0.2}}, ["p: expected one value"]),
        ("p=0.1&p=0.2", {}, ["p: expected one value"]),
        ("outputs=out", {"outputs": ["mask"]}, ["outputs: expected one value"]),
        ("prob=0.1", {}, ["'prob'", "is_test"]),
        ("", {"attr": {}}, ["'attr'", "attrs"]),
        ("", {"inputs": {"y": [1]}}, ["'y'", "one of x"]),
        ("", {"inputs": {}}, ["x: this input is required"]),
        ("", {"inputs": {"x": [1], "X": [1]}}, ["x: expected one tensor"]),
        ("", {"inputs": [1]}, ["inputs: expected an object"]),
        ("", {"x": [1]}, ["x: expected this input inside the object `inputs`"]),
        ("outputs=noise", {}, ["'noise'", "out, mask"]),
        ("p=1.5", {}, ["p: expected", "1.5"]),
        ("p=nan", {}, ["p: expected"]),
        ("", {"attrs": {"p": True}}, ["p: expected a number"]),
        ("seed=-1", {}, ["seed"]),
        ("seed=18446744073709551616", {}, ["seed"]),
        ("offset=4294967296", {}, ["offset"]),
        ("device=cuda", {}, ["device", "cpu", "got cuda"]),
        ("device=tpu", {}, ["device", "'tpu'"]),
        ("timeout=601", {}, ["timeout", "600"]),
        ("timeout=0", {}, ["timeout"]),
        ("encoding=hex", {}, ["encoding", "base64"]),
        ("if_version=0", {}, ["if_version", "workspace"]),
        ("inputs.x=other", {}, ["x: expected the name of a column", "'other'"]),
        ("", {"attrs": {"\n" * 5000: 1}}, ["unknown attribute"]),
    ],
)
def test_a_wrong_field_is_named(server, query, fields, mentions):
    response = server.http.post(f"/ops/dropout?{query}", json={**X, **fields})
    assert_problem(response, 422, "invalid_request", "dropout: ", *mentions)


def test_a_repeated_json_key_with_another_value_is_refused(server):
    response = server.http.post("/ops/gelu", content='{"inputs": {"x": [1], "x": [2]}}')
    assert_problem(response, 422, "invalid_request", "'x'")


@pytest.mark.parametrize(
    "place", ['"inputs": {"\\ud800": [1]}', '"outputs": ["\\ud800"]', '"\\ud800": 1']
)
def test_half_a_character_in_a_name_is_refused(server, place):
    for path in ("/ops/gelu", "/graph?outputs=x"):
        assert_problem(server.http.post(path, content=f"{{{place}}}"), 422, "invalid_request")


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        ("*/*", "application/json"),
        ("text/html, application/*;q=0.2", "application/json"),
        (f"{STREAM}, */*", STREAM),
        (f"application/json;q=0.5, {FILE}", FILE),
        (f"{STREAM}, application/json", "application/json"),
    ],
)
def test_accept_chooses_the_format(server, accept, expected):
    response = server.http.post("/ops/gelu", json=X, headers={"accept": accept})
    assert response.headers["content-type"] == expected


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"accept": "text/csv"}, 406),
        ({"accept": "application/json;q=0"}, 406),
        ({"content-type": "text/csv"}, 415),
        ({"content-encoding": "br"}, 415),
    ],
)
def test_other_formats_are_refused(server, headers, status):
    response = server.http.post("/ops/gelu", json=X, headers=headers)
    assert_problem(response, status, "unsupported_media_type")
