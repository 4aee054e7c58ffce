"""What must hold whether callers reach the front ends directly or through a load balancer."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from scipy.special import ndtr

from opserve_client import Client, Graph, OpserveError
from tests.pool.faults import ready_pids, tagged
from tests.support.server import wait_until


def clients(stack, urls):
    """They never retry, so every failure shows."""
    return [stack.enter_context(Client(url, api_key="first", retries=0)) for url in urls]


def _training_step():
    graph = Graph()
    first, second = graph.stored("w1"), graph.stored("w2")
    hidden = graph.gelu(graph.mul(graph.input("x"), first))
    kept = graph.dropout(hidden, p=0.1, seed=7, offset=graph.attr("step")).out
    label = graph.label_smooth(graph.input("label"))
    loss = graph.mean(graph.cross_entropy_with_softmax(graph.mul(kept, second), label).loss)
    for weight, grad in zip((first, second), graph.gradients(loss, [first, second]), strict=True):
        graph.keep(weight.name, graph.sgd(weight, grad, learning_rate=0.5))
    graph.output(loss=loss)
    return graph


def train(*urls):
    """Each step goes to the next URL. Returns the losses and the weights' bytes."""
    random, graph = np.random.default_rng(0), _training_step()
    x = random.standard_normal((64, 16), np.float32)
    batch = {"x": x, "label": np.eye(4, dtype=np.float32)[x[:, :4].argmax(1)]}
    with ExitStack() as stack:
        callers = clients(stack, urls)
        made = stack.enter_context(callers[0].workspace())
        made["w1"] = random.standard_normal((16, 32), np.float32) / 4
        made["w2"] = random.standard_normal((32, 4), np.float32) / 4
        turns = itertools.cycle([caller.open_workspace(made.id) for caller in callers])
        losses = [
            float(next(turns).run(graph, batch, {"step": n}, if_version=n + 2).outputs["loss"])
            for n in range(40)
        ]
        assert losses[-1] < losses[0] / 2
        return losses, {name: array.tobytes() for name, array in made.fetch().items()}


def lose_a_node_under_load(node, fronts, urls, faults, blow):
    """The cluster has one worker on `node`, and one elsewhere."""
    (victim,) = set(ready_pids(fronts[0], 2)) & {process.pid for process in node.processes()}
    ready_pids(fronts[1], 2)
    is_over, done = threading.Event(), []

    def keep_calling(caller, size):
        x = np.linspace(-3, 3, size) + size / 1e6
        while not is_over.is_set():
            np.testing.assert_allclose(caller.gelu(x), x * ndtr(x), rtol=1e-12)
            done.append(size)

    with ExitStack() as stack:
        callers = clients(stack, urls)
        spaces = {}
        while len(spaces) < 2:
            space = callers[0].workspace()
            fronts[0].http.post("/graph", json=tagged("where", workspace=space.id))
            if spaces.setdefault(faults.pids("where")[-1] == victim, space) is not space:
                space.close()
        threads = stack.enter_context(ThreadPoolExecutor(8))
        stack.callback(is_over.set)
        loads = [
            threads.submit(keep_calling, caller, size)
            for caller, size in zip(itertools.cycle(callers), [100, 101, 50_000, 50_001])
        ]
        wait_until(lambda: len(done) > 40, what="the load")
        faults.hold("caught", victim)  # so that one call is certainly in its hands
        while victim not in faults.pids("caught"):
            caught = threads.submit(fronts[1].http.post, "/graph", json=tagged("caught"))
            wait_until(lambda: caught.done() or victim in faults.pids("caught"))  # noqa: B023
        blow(node)

        assert caught.result().json()["outputs"]["out"]["data"] == [2, 4]
        for caller in callers:
            with pytest.raises(OpserveError) as failure:
                caller.open_workspace(spaces[True].id)
            assert (failure.value.status, failure.value.code) == (410, "workspace_lost")
        spaces[False].close()
        enough = len(done) + 40
        wait_until(lambda: len(done) > enough or any(load.done() for load in loads))
        is_over.set()
        for load in loads:
            load.result()
