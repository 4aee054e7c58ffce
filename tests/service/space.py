"""A workspace driven by plain HTTP."""

import contextlib

from tests.pool.faults import abandoned, endless_products, wait_for_jobs

ADD_ONE = {"op": "scale", "inputs": {"x": "w"}, "attrs": {"bias": 1}, "outputs": {"out": "next"}}


class Space:
    def __init__(self, server, **fields):
        self.server, self.http = server, server.http
        response = self.http.post("/workspaces", json=fields)
        assert response.status_code == 201, response.text
        self.made = response.json()
        self.id, self.path = self.made["id"], response.headers["location"]

    def put(self, query="", **tensors):
        return self.http.post(f"{self.path}/tensors?{query}", json={"inputs": tensors})

    def values(self):
        outputs = self.http.get(f"{self.path}/tensors?encoding=list").json()["outputs"]
        return {name: tensor["data"] for name, tensor in outputs.items()}

    def version(self):
        return self.http.get(self.path).json()["version"]

    @contextlib.contextmanager
    def busy(self):
        """Every call that uses it waits until this block ends, behind a change that never does."""
        wait_for_jobs(self.server, 0)
        with abandoned(self.server, endless_products("x", workspace=self.id, keep={"w": "out"})):
            wait_for_jobs(self.server, 1)
            yield

    def step(self, headers=None, **fields):
        graph = {"workspace": self.id, "nodes": [ADD_ONE], "outputs": [], "keep": {"w": "next"}}
        return self.http.post("/graph", json={**graph, **fields}, headers=headers)
