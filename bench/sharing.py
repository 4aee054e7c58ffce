"""Two teams on one worker: small calls beside long jobs, and batching beside a plain server."""

import contextlib
import functools
import gc
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
from huggingface_hub import hf_hub_download

from bench import models
from bench.cases import Array
from bench.load import Connection, drive, http_request
from bench.processes import Served, opserve, peer_server
from bench.report import Ratio, Report, Target, at_least, at_most, figure, interleave, table
from opserve_client import Client, Graph, OpserveError, Trainer, Value
from opserve_client.wire import arrow_decode, arrow_encode
from opserve_client.wire.message import ARROW_STREAM, Memory

KEYS = '[large]\nkey = "large"\n[small]\nkey = "small"\n'
SMALL_CALL_SECONDS = 0.1  # from one to the next
LONG_SECONDS, TURN_SECONDS, ROUNDS = 30, 2.0, 5
SIDE, CHAIN_NODES = 8192, 4096
CLIENTS, TOKENS, BATCHING_ROUNDS, BATCHING_SECONDS = 16, 16, 11, 1.0


def _arrow_request(op: str, tensors: dict[str, Array]) -> bytes:
    body = b"".join(arrow_encode.encode(tensors, {}, "inputs").pieces)
    headers = {"content-type": ARROW_STREAM, "authorization": "Bearer small"}
    return http_request(f"/ops/{op}", headers, body)


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


@contextlib.contextmanager
def _small_calls(connection: Connection, latencies: list[float]) -> Iterator[None]:
    """Each is timed from when it was due, so a slow one counts against those that it delays."""
    has_ended = threading.Event()
    gc.freeze()  # or this process's own searches for garbage would be timed too

    def keep_calling() -> None:
        due = time.perf_counter()
        while not has_ended.wait((due := due + SMALL_CALL_SECONDS) - time.perf_counter()):
            connection.call()
            latencies.append(time.perf_counter() - due)

    with ThreadPoolExecutor(1) as thread:
        calling = thread.submit(keep_calling)
        try:
            yield
        finally:
            has_ended.set()
        calling.result()


def _p99(beside: str, latencies: list[float]) -> Target:
    ms = 1000 * np.array(latencies)
    note = f"(median {np.median(ms):.1f}, at worst {ms.max():.0f}, of {len(ms)})"
    what = f"p99 of a 4 KiB call beside {beside}, ms"
    return at_most(what, 50, float(np.percentile(ms, 99)), note)


def _slowdown(
    name: str, work: Callable[[], object], small: Connection, latencies: list[float]
) -> Target:
    def beside_small_calls() -> float:
        with _small_calls(small, latencies):
            return _seconds(work)

    times = interleave({"alone": lambda: _seconds(work), "beside": beside_small_calls}, ROUNDS)
    what = f"{name}'s time beside those calls, over its time alone"
    return at_most(what, 1.15, Ratio.of(times["beside"], times["alone"]))


def _product(ops: Client, terms: int, timeout: float | None = None) -> None:
    """One matrix product. Its operands are views of a column and a row, to spare memory."""
    g = Graph()
    x = g.expand(g.input("column"), shape=[SIDE, terms])
    y = g.expand(g.input("row"), shape=[terms, SIDE])
    g.output(least=g.min(g.matmul(x, y)))
    ones = np.ones(SIDE, np.float32)
    reply = ops.run(g, {"column": ones[:, None], "row": ones[None]}, timeout=timeout)
    assert reply.outputs["least"] == terms


def _stopping(served: Served, ops: Client, terms: int) -> Target:
    """A job's memory counts as in flight until its worker has let go of it."""
    delays = []
    with httpx.Client(base_url=served.url, headers={"authorization": "Bearer small"}) as http:
        for _ in range(ROUNDS):
            with contextlib.suppress(OpserveError):
                _product(ops, terms, timeout=0.5)
            gave_up = time.perf_counter()
            while "\nopserve_inflight_bytes 0.0" not in http.get("/metrics").text:
                pass
            delays.append(1000 * (time.perf_counter() - gave_up))
    return at_most("ms for that product to stop after its 504, at worst", 100, max(delays))


def _beside_a_product(served: Served, ops: Client, small: Connection) -> list[Target]:
    _product(ops, 1024)
    terms_a_second = 2048 / min(_seconds(lambda: _product(ops, 2048)) for _ in range(3))
    long_terms = int(LONG_SECONDS * terms_a_second)
    latencies: list[float] = []
    with _small_calls(small, latencies):
        took = _seconds(lambda: _product(ops, long_terms))
    turn = functools.partial(_product, ops, int(TURN_SECONDS * terms_a_second))
    return [
        _p99(f"one product of {took:.0f} s", latencies),
        _stopping(served, ops, long_terms),
        _slowdown("a product", turn, small, []),
    ]


def _loss(g: Graph) -> Value:
    tokens = {name: g.input(name) for name in models.sentences(1, 1)}
    first_token = g.call("minilm", tokens)["last_hidden_state"][:, 0]
    return g.cross_entropy(first_token, g.input("labels"))


def _beside_fine_tuning(ops: Client, small: Connection) -> list[Target]:
    batch, latencies = {**models.sentences(16, 32), "labels": np.arange(16)}, list[float]()
    ops.put("minilm", hf_hub_download(*models.MINILM_ONNX))
    with ops.workspace() as space:
        trainer = Trainer(ops, space, _loss, learning_rate=2e-5, max_norm=1.0)
        with _small_calls(small, latencies):  # the first step compiles
            trainer.step(batch)
        steps = max(1, round(TURN_SECONDS / _seconds(lambda: trainer.step(batch))))
        slowdown = _slowdown(
            "fine-tuning", lambda: [trainer.step(batch) for _ in range(steps)], small, latencies
        )
    return [_p99("fine-tuning MiniLM, from its first step", latencies), slowdown]


def _beside_compiling(ops: Client, small: Connection) -> Target:
    g, latencies = Graph(), list[float]()
    value = g.input("x")
    for choice in np.random.default_rng(0).integers(4, size=CHAIN_NODES):
        value = (g.tanh, g.sigmoid, g.abs, g.sin)[choice](value)
    g.output(out=value)
    with _small_calls(small, latencies):
        took = _seconds(lambda: ops.run(g, {"x": np.ones(16, np.float32)}))
    return _p99(f"compiling {CHAIN_NODES:,} nodes for {took:.0f} s", latencies)


def _rate(connections: list[Connection], seconds: float = BATCHING_SECONDS) -> float:
    return drive(connections, seconds).rate


def _batching(served: Served, ops: Client) -> Report:
    file = hf_hub_download(*models.MINILM_ONNX)
    ops.put("alone", file, batch=False, share=True)
    ops.put("batched", file, batch=True, share=True)
    sentences = [
        {
            "input_ids": row[None],
            "attention_mask": 0 * row[None] + 1,
            "token_type_ids": 0 * row[None],
        }
        for row in models.tokens(CLIENTS, TOKENS)
    ]
    raw = [np.stack(list(sentence.values())).tobytes() for sentence in sentences]
    reply_bytes = TOKENS * 384 * 4
    with peer_server("minilm", MODEL_FILE=file) as peer:
        requests = {
            "opserve, batched": (served, [_arrow_request("batched", s) for s in sentences]),
            "opserve, not batched": (served, [_arrow_request("alone", s) for s in sentences]),
            "FastAPI, in turn": (peer, [http_request("/in-turn", {}, body) for body in raw]),
            "FastAPI, on threads": (peer, [http_request("/on-threads", {}, body) for body in raw]),
        }
        clients = {
            name: [Connection(server.port, request, reply_bytes) for request in each]
            for name, (server, each) in requests.items()
        }
        for connections in clients.values():
            _rate(connections, 2 * BATCHING_SECONDS)
        turns = {name: functools.partial(_rate, each) for name, each in clients.items()}
        rates = interleave(turns, BATCHING_ROUNDS)
    for batched, alone, *theirs in zip(*clients.values(), strict=True):
        states = [
            arrow_decode.decode(c.body, "outputs", Memory()).tensors for c in (batched, alone)
        ]
        got, expected = (np.asarray(each["last_hidden_state"]).ravel() for each in states)
        np.testing.assert_array_equal(got, expected)
        for connection in theirs:
            np.testing.assert_allclose(got, np.frombuffer(connection.body, np.float32), atol=1e-4)
    batched_rates, alone_rates, *peer_rates = rates.values()
    best = max(peer_rates, key=statistics.median)
    targets = [
        at_least("sentences a second, batched over not", 1.3, Ratio.of(batched_rates, alone_rates)),
        at_least("the same, over the faster FastAPI server", 1.5, Ratio.of(batched_rates, best)),
    ]
    rows = [(name, figure(statistics.median(each))) for name, each in rates.items()]
    return Report(targets, [table((f"MiniLM, {CLIENTS} clients", "sentences a second"), rows)])


def measure() -> Report:
    with tempfile.TemporaryDirectory() as folder:
        (keys := Path(folder, "keys.toml")).write_text(KEYS)
        with (
            opserve("--cpu-workers", 1, "--keys-file", keys) as served,
            Client(served.url, api_key="large", timeout=600) as ops,
        ):
            request = _arrow_request("label_smooth", {"label": np.ones(1024, np.float32)})
            small = Connection(served.port, request)
            small.call()
            targets = [
                *_beside_a_product(served, ops, small),
                *_beside_fine_tuning(ops, small),
                _beside_compiling(ops, small),
            ]
            batching = _batching(served, ops)
    return Report([*targets, *batching.targets], batching.tables)
