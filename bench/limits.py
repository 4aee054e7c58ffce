"""Requests past each limit under a memory cap, and how a very large call scales."""

import functools
import gzip
import json
import socket
import time

import numpy as np
import pyarrow as pa

from bench import load
from bench.graphs import MIB, memory_of, worker_pids
from bench.processes import opserve
from bench.protocols import arrow_exchange
from bench.report import Ratio, Report, Target, at_most, interleave
from bench.wire import connect, labels, medians
from opserve_client.wire.message import ARROW_STREAM

GIB = 1 << 30


def _over_limit_requests() -> dict[str, bytes]:
    def post(path: str, document: object) -> bytes:
        return load.http_request(path, {}, json.dumps(document).encode())

    def arrow(table: pa.Table, compression: str | None) -> bytes:
        sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression=compression)
        with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
            writer.write_table(table)
        return load.http_request(
            "/ops/gelu", {"content-type": ARROW_STREAM}, bytes(sink.getvalue())
        )

    def empty(*shape: int) -> dict[str, object]:
        return {"shape": shape, "data": []}

    def node(op: str, out: str, **inputs: str) -> dict[str, object]:
        return {"op": op, "inputs": inputs, "outputs": {"out": out}}

    products = [node("mul", "m0", x="a", y="b")]
    products += [node("mul", f"m{n + 1}", x=f"m{n}", y=f"m{n}") for n in range(6)]
    halves = {"a": empty(12000, 0) | {"dtype": "fp16"}, "b": empty(0, 12000) | {"dtype": "fp16"}}
    zeros = pa.table({"x": pa.chunked_array([np.zeros(32 * MIB)] * 16)})
    return {
        "a body of 2 GiB": b"POST /ops/gelu HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % (2 * GIB),
        "4 GiB in zstd": arrow(zeros, "zstd"),
        "1.5 GiB in gzip": load.http_request(
            "/ops/gelu", {"content-encoding": "gzip"}, gzip.compress(bytes(3 * GIB // 2), 1)
        ),
        "a result of 40 PB": post(
            "/ops/mul", {"inputs": {"x": empty(10**8, 0), "y": empty(0, 10**8)}}
        ),
        "50 million list items": load.http_request(
            "/ops/gelu", {}, b'{"inputs": {"x": [' + b"0," * 50_000_000 + b"0]}}"
        ),
        "4.1 million list items": post("/ops/gelu", {"inputs": {"x": [0] * 4_100_000}}),
        "a billion empty lists": post("/ops/gelu", {"inputs": {"x": empty(10**9, 0)}}),
        "2e13 flops": post("/graph", {"inputs": halves, "nodes": products, "outputs": ["m6"]}),
        "100,000 nodes": post(
            "/graph", {"nodes": [node("gelu", "y", x="x")] * 100_000, "outputs": []}
        ),
    }


def _refusal_target() -> Target:
    times = []
    with opserve(
        "--max-inflight-bytes", GIB // 2, prefix=["prlimit", f"--data={2 * GIB}"]
    ) as served:
        for name, request in _over_limit_requests().items():
            with socket.create_connection(("127.0.0.1", served.port), timeout=60) as connection:
                started = time.perf_counter()
                connection.sendall(request)
                if (status := connection.recv(4096))[:12] != b"HTTP/1.1 413":
                    raise AssertionError(f"{name} got {status!r}")
                times.append((time.perf_counter() - started, name))
    return at_most("seconds to refuse a request past a limit, in 2 GiB, at worst", 1, *max(times))


def _large_call_targets() -> list[Target]:
    small, large = labels(16 * MIB), labels(160 * MIB)
    with opserve() as served:
        pids = [served.pid, *worker_pids(served)]

        def used(field: str) -> int:
            """Both processes map the shared memory, and it counts once."""
            return sum(memory_of(pid, field) for pid in pids) - memory_of(pids[-1], "RssShmem")

        before = used("VmRSS")
        connections = {"large": connect(served.port, arrow_exchange(large), large)}
        peak = used("VmHWM") - before
        connections["small"] = connect(served.port, arrow_exchange(small), small)
        turns = {
            name: functools.partial(load.repeat, c.call, 0.3) for name, c in connections.items()
        }
        times = medians(interleave(turns, 7))
    return [
        at_most(
            "time of a 160 MiB call over a 16 MiB one's",
            12,
            Ratio.of(times["large"], times["small"]),
        ),
        at_most("its peak memory over its inputs plus outputs", 1.3, peak / (2 * large.nbytes)),
    ]


def measure() -> Report:
    return Report([_refusal_target(), *_large_call_targets()])
