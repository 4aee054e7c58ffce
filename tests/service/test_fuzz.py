"""Generated and mutated requests never get a 500, kill a worker or hang.

FUZZ_CASES sets how many are tried, split between Schemathesis and mutation.
"""

import copy
import json
import os
import random

import numpy as np
import pyarrow as pa
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from tests.support.catalog import ONE_OF_EACH_KIND, OPS, example_outputs
from tests.support.server import Server, wait_until
from tests.support.wire import FILE, STREAM, b64, ipc, tensor_column, whole_table

CASES = int(os.environ.get("FUZZ_CASES", "3000"))
pytestmark = pytest.mark.timeout(240 + CASES // 10)

GRID = np.arange(12, dtype="f4").reshape(3, 4)
ODD_VALUES = [
    *(None, True, 0, -1, 1, 2, 0.5, -0.0, 1e308, 5e-324, 2**31, 2**63, 2**64, -(10**30), 10**400),
    *(
        float("nan"),
        float("inf"),
        "",
        "x",
        "w",
        "h",
        "a@GRAD",
        "NaN",
        "\ud800",
        "\0",
        "AAAA",
        "0,1",
    ),
    *("bool", "int64", "bf16", "float64", "cuda", "list", [], [[]], [0], [0, 0], [-1], [[1], [2]]),
    *([0, 2**40], [1] * 17, {}, {"ref": "w"}, {"data": []}, {"shape": [2**31, 0], "data": []}),
]


@pytest.fixture(scope="module")
def target():
    with Server("--max-result-bytes", "8MiB", "--max-workspaces", 10**6) as server:
        yield server
        assert {(w["state"], w["restarts"]) for w in server.workers()} == {("ready", 0)}
        wait_until(lambda: server.metric("opserve_inflight_bytes") == 0)
        assert "Traceback" not in server.log


def json_seeds(workspace):
    nodes = [
        {"op": "mul", "inputs": {"x": "x", "y": "w"}, "outputs": {"out": "h"}},
        {"op": "dropout", "inputs": {"x": "h"}, "attrs": {"axis": [0]}, "outputs": {"out": "d"}},
        {"op": "mean", "inputs": {"x": "d"}, "attrs": {"axis": 1}, "outputs": {"out": "a"}},
    ]
    graph = {"inputs": {"x": b64(GRID)}, "nodes": nodes, "backward": "a", "outputs": ["w@GRAD"]}
    tensor = {"name": "x", "shape": [2], "datatype": "FP32", "data": [1, 2], "parameters": {}}
    infer = {"id": "1", "inputs": [tensor], "parameters": {"p": 0.5, "timeout": 10**7}}
    others = [
        ("/graph", {**graph, "workspace": workspace, "keep": {"last": "a"}, "encoding": "list"}),
        (f"/workspaces/{workspace}/tensors", {"inputs": {"v": {"dtype": "int32", "data": [1]}}}),
        ("/v2/models/dropout/infer", {**infer, "outputs": [{"name": "mask"}]}),
    ]
    calls = [
        (
            f"/ops/{op.name}",
            {
                "inputs": dict(op.example_inputs),
                "attrs": op.parse_attrs(op.example_attrs.items()).as_used()
                | ({"seed": 1} if "seed" in op.attrs.model_fields else {}),
                "outputs": list(example_outputs(op)),
            },
        )
        for op in OPS.values()
    ]
    return calls + 24 * others


def arrow_seeds():
    labels = pa.array(["a", "b", None]).dictionary_encode()
    tables = {
        "/ops/mul": whole_table({"x": GRID, "y": GRID.T}, attrs={"x_num_col_dims": 1}),
        "/ops/gelu": pa.table({"x": tensor_column(GRID.reshape(3, 2, 2), permutation=[1, 0])}),
        "/ops/softmax?inputs.x=e": pa.table({"n": labels, "e": [[1.0, None], [2, 3], [4, 5]]}),
        "/ops/dropout_grad": pa.table({"mask": [True, False], "out_grad": [1.0, None]}),
    }
    return [
        (path, media_type, ipc(table, media_type, compression, batch_rows=2))
        for path, table in tables.items()
        for media_type in (STREAM, FILE)
        for compression in (None, None, "lz4", "zstd")
    ]


def mutate_document(document, chance):
    document = copy.deepcopy(document)
    for _ in range(chance.choice([1, 1, 2, 3])):
        holder = document
        while holder:
            key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not (holder[key] and isinstance(holder[key], dict | list)) or chance.random() < 0.25:
                if chance.random() < 0.15:
                    del holder[key]
                else:
                    holder[key] = copy.deepcopy(chance.choice(ODD_VALUES))
                break
            holder = holder[key]
    return json.dumps(document).encode()


def mutate_bytes(body, chance):
    body = bytearray(body)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at, kind = chance.randrange(len(body) + 1), chance.random()
        if kind < 0.5:
            body[at : at + 1] = bytes([chance.choice([0, 1, 255, chance.randrange(256)])])
        elif kind < 0.9:
            width = chance.choice([4, 8])
            number = chance.choice([0, -1, 1, 8, 2**31 - 1, -(2**31), 2 ** (8 * width - 2)])
            at -= at % width
            body[at : at + width] = number.to_bytes(width, "little", signed=True)
        else:
            body[at : at + chance.choice([0, 8, 10**6])] = body[:8]
    return bytes(body)


@pytest.mark.slow
def test_mutated_bodies(target):
    chance = random.Random(0)
    workspace = target.http.post("/workspaces").json()["id"]
    target.http.post(f"/workspaces/{workspace}/tensors", json={"inputs": {"w": b64(GRID.T)}})
    documents, tables, statuses = json_seeds(workspace), arrow_seeds(), set()
    for _ in range(CASES * 19 // 20):
        if (kind := chance.random()) < 0.5:
            path, media_type, body = chance.choice(tables)
            body = mutate_bytes(body, chance)
        else:
            (path, document), media_type = chance.choice(documents), "application/json"
            text = json.dumps(document).encode()
            body = mutate_bytes(text, chance) if kind < 0.6 else mutate_document(document, chance)
        response = target.http.post(path, content=body, headers={"content-type": media_type})
        asked_to_hurry = response.status_code == 504 and "within 60 s" not in response.text
        assert response.status_code < 500 or asked_to_hurry, (path, body, response.text)
        statuses.add(response.status_code)
    assert statuses >= {200, 400, 422}


@pytest.mark.parametrize("is_usual", [True, False])
@pytest.mark.slow
def test_requests_generated_from_the_openapi_document(target, is_usual):
    config = schemathesis.Config.from_dict({"generation": {"mode": "all"}})
    schema = schemathesis.openapi.from_url(f"{target.url}/openapi.json", config=config)
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) > len(OPS)
    rest = {f"/ops/{name}" for name in OPS if name not in ONE_OF_EACH_KIND}
    operations = [each for each in operations if (each.path not in rest) == is_usual]
    modes = schemathesis.GenerationMode
    for operation in operations:
        strategy = operation.as_strategy(modes.POSITIVE) | operation.as_strategy(modes.NEGATIVE)

        @settings(
            max_examples=max(3, CASES // 20 // len(operations)),
            suppress_health_check=list(HealthCheck),
            phases=[Phase.generate],
        )
        @given(strategy)
        def check(case):
            response = case.call()
            # A generated timeout can be too short for any call.
            if response.status_code != 504:
                checks = [not_a_server_error, response_schema_conformance]
                case.validate_response(response, checks=checks)

        check()
