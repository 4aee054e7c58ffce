"""Multiply a polars table's column by weights that stay on the server, with plain HTTP."""

import os

import httpx
import polars as pl

URL = os.environ.get("OPSERVE_URL", "http://127.0.0.1:8000")
KEY = os.environ.get("OPSERVE_API_KEY")

table = pl.DataFrame(
    {"word": ["cat", "dog", "eel"], "embedding": [[1, 0, 2], [0, 1, 1], [3, 1, 0]]},
    schema_overrides={"embedding": pl.Array(pl.Float32, 3)},
)
weights = [[1, -1], [0.5, 0], [0, 2]]

with httpx.Client(base_url=URL, headers={"Authorization": f"Bearer {KEY}"} if KEY else {}) as http:
    workspace = http.post("/workspaces", json={"ttl": 60}).raise_for_status().json()["id"]
    stored = http.post(f"/workspaces/{workspace}/tensors", json={"inputs": {"w": weights}})
    stored.raise_for_status()
    # The query binds x to a column and y to the weights. The other columns are ignored.
    reply = http.post(
        "/ops/mul",
        params={"workspace": workspace, "inputs.x": "embedding", "inputs.y": "ref:w"},
        headers={"Content-Type": "application/vnd.apache.arrow.stream"},
        content=table.write_ipc_stream(None).getvalue(),
    ).raise_for_status()
    http.delete(f"/workspaces/{workspace}")

print(table.with_columns(scores=pl.read_ipc_stream(reply.content)["out"]))
