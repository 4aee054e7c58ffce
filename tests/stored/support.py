"""Small models, and what NumPy says that they compute."""

import numpy as np

from tests.onnx.support import parsed
from tests.support.catalog import OPS

X = np.float32([[1, -2], [0.5, 3], [-1, -1]])
W = np.float32([[0.5, -1, 2], [0.25, 1, -0.5]])
B = np.float32([0.5, -1, 0.25])


def dense(x=X, w=W, b=B):
    return np.maximum(x @ w + b, 0)


def dense_gradients(x=X, w=W, b=B):
    """Of the sum of `dense`."""
    is_on = (dense(x, w, b) > 0).astype(x.dtype)
    return {"x": is_on @ w.T, "w": x.T @ is_on, "b": is_on.sum(0)}


def node(op, out, attrs=None, **inputs):
    return {"op": op, "inputs": inputs, "attrs": attrs, "outputs": {"out": out}}


def dense_graph(**fields):
    nodes = [
        node("matmul", "product", x="x", y="w"),
        node("add", "total", x="product", y="b"),
        node("relu", "y", x="total"),
    ]
    weights = {"w": W.tolist(), "b": B.tolist()}
    return {"arguments": ["x"], "inputs": weights, "nodes": nodes, "outputs": ["y"], **fields}


def dense_onnx(w=W):
    text = """dense (float[rows, 2] x) => (float[rows, 3] y) {
        product = MatMul(x, w)
        total = Add(product, b)
        y = Relu(total)
    }"""
    return parsed(text, w=w, b=B)


def stamped_graph(stamp, size=2):
    """Each of its two outputs is x times a weight that is full of `stamp`."""
    nodes = [node("multiply", f"by_{name}", x="x", y=name) for name in "ab"]
    weights = {name: [stamp] * size for name in "ab"}
    return {"arguments": ["x"], "inputs": weights, "nodes": nodes, "outputs": ["by_a", "by_b"]}


def put(server, name, source, **options):
    if isinstance(source, dict):
        return server.http.put(f"/ops/{name}", json=source, **options)
    data = source if isinstance(source, bytes) else source.SerializeToString()
    return server.http.put(f"/ops/{name}", content=data, **options)


def store(server, name, source, **options):
    reply = put(server, name, source, **options)
    assert reply.is_success, reply.text
    return reply.json()


def outputs_of(reply):
    assert reply.status_code == 200, reply.text
    return {name: tensor["data"] for name, tensor in reply.json()["outputs"].items()}


def call(server, name, attrs=None, **inputs):
    listed = {n: v.tolist() if isinstance(v, np.ndarray) else v for n, v in inputs.items()}
    return server.http.post(f"/ops/{name}", json={"inputs": listed, "attrs": attrs or {}})


def stored_names(server, **options):
    return [
        op["name"] for op in server.http.get("/ops", **options).json()["ops"] if "version" in op
    ]


def delete_all(server):
    """This list of names is much quicker to make than /ops."""
    for name in {op["name"] for op in server.http.post("/v2/repository/index").json()} - set(OPS):
        assert server.http.delete(f"/ops/{name}").status_code == 204


def version_folders(state):
    return sorted((state / "ops/versions").iterdir())


def stamp_of(server, spelling, **options):
    """Which stamped graph answers to a spelling, or else the status."""
    reply = server.http.post(f"/ops/{spelling}", json={"inputs": {"x": 1}}, **options)
    return np.ravel(outputs_of(reply)["by_a"])[0] if reply.is_success else reply.status_code


def wrapping(spelling):
    """A graph that has another's outputs."""
    inner = {"op": spelling, "inputs": {"x": "x"}, "outputs": {"by_a": "by_a"}}
    return {"arguments": ["x"], "nodes": [inner], "outputs": ["by_a"]}


def keys_file(folder, *teams):
    """Each team's key is its name, and the one named admin is one."""
    tables = (f'[{t}]\nkey = "{t}"\nadmin = {str(t == "admin").lower()}\n' for t in teams)
    (path := folder / "keys.toml").write_text("".join(tables))
    return path


def as_team(team):
    return {"headers": {"authorization": f"Bearer {team}"}}
