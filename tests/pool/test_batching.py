"""Queued calls to one stored op run together, if each then gets the answer that it would alone."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.pool.faults import tagged
from tests.stored.support import node, outputs_of, store
from tests.support.server import wait_until
from tests.support.wire import assert_problem

WORKERS = 1
TABLE = np.random.default_rng(0).standard_normal((50, 24), np.float32)


def encoder_graph():
    nodes = [
        node("embedding", "words", x="ids", weight="table"),
        node("matmul", "scores", {"transpose_y": True}, x="words", y="words"),
        node("multiply", "scaled", x="scores", y="gain"),
        node("softmax", "y", x="scaled"),
    ]
    inputs = {"table": TABLE.tolist()}
    return {"arguments": ["ids", "gain"], "inputs": inputs, "nodes": nodes, "outputs": ["y"]}


def batch_size(reply):
    return int(reply.headers.get("server-timing", "").partition("batch;desc=")[2] or 1)


@pytest.fixture
def together(pool, pids, faults, begin):
    """Posts bodies to an op while the worker is held, and returns their replies."""

    def post(op, bodies, meanwhile=lambda replies: None):
        faults.reset()
        faults.hold("block", *pids)
        blocking = begin(tagged("block"))
        faults.wait_for_start("block")
        with ThreadPoolExecutor(len(bodies)) as threads:
            replies = [threads.submit(pool.http.post, f"/ops/{op}", json=body) for body in bodies]
            wait_until(
                lambda: (
                    pool.metric("opserve_queued_jobs")
                    == 1 + sum(not reply.done() for reply in replies)
                )
            )
            meanwhile(replies)
            faults.release("block")
        assert blocking.result().is_success
        return [reply.result() for reply in replies]

    return post


def sentences(rows, seed=0, gain=0.5):
    chance = np.random.default_rng(seed)
    return [
        {"inputs": {"ids": chance.integers(50, size=(n, 5)).tolist(), "gain": gain}} for n in rows
    ]


def until_batched(together, op, bodies):
    """A batch's shape is planned only once it has been wanted a few times."""
    return wait_until(lambda: max(map(batch_size, r := together(op, bodies))) > 1 and r)


@pytest.fixture(scope="module")
def encoders(_module_pool):
    assert store(_module_pool, "batched", encoder_graph())["batch"]
    assert not store(_module_pool, "alone", encoder_graph(), params={"batch": "false"})["batch"]


@pytest.mark.usefixtures("encoders")
@pytest.mark.parametrize("rows", [[1] * 8, [3, 1, 2, 1]], ids=str)
def test_each_call_of_a_batch_gets_the_bits_that_it_would_alone(pool, together, rows):
    bodies = sentences(rows) + sentences([1], gain=2.0)
    counted = pool.metric("opserve_batched_calls_total")
    replies = until_batched(together, "batched", bodies)
    assert batch_size(replies[-1]) == 1  # it differs in an input that has no rows
    assert pool.metric("opserve_batched_calls_total") > counted
    for body, reply, alone in zip(bodies, replies, together("alone", bodies), strict=True):
        assert (outputs_of(reply), batch_size(alone)) == (outputs_of(alone), 1)
        words = TABLE[body["inputs"]["ids"]].astype(float)
        powers = np.exp(words @ words.transpose(0, 2, 1) * body["inputs"]["gain"])
        expected = powers / powers.sum(-1, keepdims=True)
        np.testing.assert_allclose(outputs_of(reply)["y"], expected, rtol=1e-4, atol=1e-30)


@pytest.mark.usefixtures("encoders")
def test_a_bad_or_late_call_fails_no_other_of_its_batch(pool, together):
    bodies = sentences([1] * 9, seed=1)
    expected = [outputs_of(reply) for reply in until_batched(together, "batched", bodies)]
    bodies[2]["inputs"]["ids"][0][3] = 50
    bodies[5]["timeout"] = 0.05
    replies = together("batched", bodies, meanwhile=lambda replies: replies[5].result())
    assert_problem(replies.pop(5), 504, "deadline_exceeded")
    alone = pool.http.post("/ops/batched", json=bodies[2])
    assert (replies.pop(2).json(), alone.status_code) == (alone.json(), 422)
    assert list(map(outputs_of, replies)) == [e for n, e in enumerate(expected) if n not in (2, 5)]


def test_calls_whose_rows_a_batch_would_change_run_alone(pool, together):
    """`gain` has the rows' length only by chance, and dropout draws by position."""
    options = {"params": {"batch": "true"}}
    scaled = node("multiply", "y", x="x", y="gain")
    graph = {"arguments": ["x", "gain"], "nodes": [scaled], "outputs": ["y"]}
    store(pool, "scaled", graph, **options)
    graph = {"arguments": ["x"], "nodes": [node("dropout", "y", x="x")], "outputs": ["y"]}
    store(pool, "noisy", graph, **options)
    gains = [{"inputs": {"x": [[1, 2, 3, 4]], "gain": [n]}} for n in range(4)]
    noisy = [{"inputs": {"x": [[1] * 64]}, "attrs": {"seed": 3}}] * 4
    mask = outputs_of(pool.http.post("/ops/noisy", json=noisy[0]))
    for _ in range(5):
        got = [outputs_of(reply)["y"] for reply in together("scaled", gains)]
        assert got == [[[n, 2 * n, 3 * n, 4 * n]] for n in range(4)]
        assert [outputs_of(reply) for reply in together("noisy", noisy)] == [mask] * 4


def assert_stays_alone(pool, together, op, bodies, expected):
    """Whether the worker has planned a batch of it, or a caller's own call has that shape."""
    whole = {n: [row for body in bodies for row in body["inputs"][n]] for n in bodies[0]["inputs"]}
    assert pool.http.post(f"/ops/{op}", json={"inputs": whole}).is_success
    for _ in range(5):
        replies = together(op, bodies)
        assert [outputs_of(reply)["y"] for reply in replies] == expected
        assert set(map(batch_size, replies)) == {1}


def test_a_table_that_is_as_long_as_its_ids_stays_with_its_caller(pool, together):
    nodes = [node("gather", "y", x="table", index="ids")]
    graph = {"arguments": ["table", "ids"], "nodes": nodes, "outputs": ["y"]}
    store(pool, "lookup", graph, params={"batch": "true"})
    tables = [[[10 * n + row] * 4 for row in range(3)] for n in range(5)]
    bodies = [{"inputs": {"table": table, "ids": [2, 1, 0]}} for table in tables]
    assert_stays_alone(pool, together, "lookup", bodies, [table[::-1] for table in tables])


def test_an_op_that_centres_its_rows_runs_alone_whatever_its_flag_says(pool, together):
    nodes = [node("mean", "m", {"axis": 0}, x="x"), node("subtract", "y", x="x", y="m")]
    graph = {"arguments": ["x"], "nodes": nodes, "outputs": ["y"]}
    described = store(pool, "centred", graph, params={"batch": "true"})
    assert not described["batch"]
    assert described["runs_alone"] == "in centred: node 1 (subtract), one row can read another"
    bodies = [{"inputs": {"x": [[n], [3 * n]]}} for n in range(4)]
    assert_stays_alone(pool, together, "centred", bodies, [[[-n], [n]] for n in range(4)])
