"""Bodies made and read with plain pyarrow, base64 and sockets, and none of opserve's codecs."""

import base64
import contextlib
import http.client
import json
import math
import socket

import numpy as np
import pyarrow as pa

STREAM = "application/vnd.apache.arrow.stream"
FILE = "application/vnd.apache.arrow.file"


def b64(array):
    data = base64.b64encode(array.tobytes()).decode()
    return {"dtype": array.dtype.name, "shape": list(array.shape), "data": data}


def from_json(tensor):
    if isinstance(tensor["data"], str) and tensor["shape"]:
        flat = np.frombuffer(base64.b64decode(tensor["data"]), tensor["dtype"])
        return flat.reshape(tensor["shape"])
    return np.array(tensor["data"], tensor["dtype"]).reshape(tensor["shape"])


def tensor_column(rows, permutation=None):
    kind = pa.fixed_shape_tensor(
        pa.from_numpy_dtype(rows.dtype), rows.shape[1:], permutation=permutation
    )
    flat = rows.reshape(len(rows), math.prod(rows.shape[1:]))
    return pa.ExtensionArray.from_storage(kind, pa.array(list(flat), kind.storage_type))


def whole_table(arrays, **fields):
    columns = {name: tensor_column(np.asarray(array)[None]) for name, array in arrays.items()}
    return pa.table(columns, metadata={"opserve": json.dumps(fields)})


def ipc(table, media_type=STREAM, compression=None, batch_rows=None):
    sink = pa.BufferOutputStream()
    new = pa.ipc.new_file if media_type == FILE else pa.ipc.new_stream
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, batch_rows)
    return sink.getvalue().to_pybytes()


def post_table(server, path, table, media_type=STREAM, accept="*/*", **options):
    headers = {"content-type": media_type, "accept": accept}
    return server.http.post(path, content=ipc(table, media_type, **options), headers=headers)


def read_table(response):
    assert response.status_code == 200, response.text
    is_file = response.headers["content-type"] == FILE
    table = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(response.content).read_all()
    table.validate(full=True)
    return table


def read_whole(response):
    table = read_table(response)
    assert table.num_rows == 1
    arrays = {
        name: column.chunk(0).storage.values.to_numpy().reshape(column.type.shape)
        for name, column in zip(table.column_names, table.columns, strict=True)
    }
    return arrays, json.loads(table.schema.metadata[b"opserve"])


def assert_problem(response, status, code, *mentions):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    assert response.headers["x-request-id"]
    problem = response.json()
    assert (problem["status"], problem["code"]) == (status, code)
    assert problem["title"]
    for mention in mentions:
        assert mention in problem["detail"]
    assert "Traceback" not in problem["detail"]
    assert len(problem["detail"]) < 700
    return problem


def head(path, length, *lines, method="POST"):
    start = [f"{method} {path} HTTP/1.1", "host: localhost", f"content-length: {length}"]
    return "\r\n".join([*start, *lines, "", ""]).encode()


@contextlib.contextmanager
def raw_connection(server, sent=b""):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(sent)
        yield connection


def raw_reply(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, response.headers, response.read()
