"""POST /graph/weights, over plain HTTP."""

import pytest

NODE = {"op": "matmul", "inputs": {"x": "x", "y": "w"}, "outputs": {"out": "y"}}
MATRIX = {"dtype": "float16", "shape": [2, 1]}


def test_it_tells_the_roles_of_a_graphs_floats_and_lists_an_ops(server, space):
    graph = {"nodes": [NODE], "backward": "y", "tensors": {"w": MATRIX}, "ops": ["mlp"]}
    reply = server.http.post("/graph/weights", json=graph).json()
    assert reply["tensors"] == {"w": {"role": "parameter", "used": True}}
    assert reply["float16"]
    assert {port: found["used"] for port, found in reply["ops"]["mlp"].items()} == dict.fromkeys(
        ("one", "one.bias", "two"), False
    )


@pytest.mark.parametrize(
    ("body", "status", "mention"),
    [
        ({"nodes": [3]}, 422, "node 0"),
        ({"nodes": [{**NODE, "inputs": {"x": "x"}}]}, 422, "y: this input is required"),
        ({"tensors": {"w": {**MATRIX, "shape": [-1]}}}, 422, "tensors"),
        ({"inputs": {"w": [1]}}, 422, "inputs: expected none"),
        ({"ops": ["absent"]}, 404, "absent"),
    ],
)
def test_a_wrong_request_is_refused(server, body, status, mention):
    reply = server.http.post("/graph/weights", json=body)
    assert (reply.status_code, mention in reply.json()["detail"]) == (status, True)
