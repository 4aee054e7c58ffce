"""Mutated graphs are stored or refused, and whatever is stored can be described and called."""

import os
import random

import pytest

from tests.service.test_fuzz import mutate_document
from tests.stored.support import B, W, X, dense_graph, node, store
from tests.support.wire import b64

CASES = int(os.environ.get("FUZZ_CASES", "3000")) // 5


def seeds():
    inner = {"op": "seed@1", "inputs": {"x": "x", "b": "b"}, "outputs": {"y": "h"}}
    noisy = node("dropout", "y", {"p": 0.5, "seed": 3}, x="h")
    scaled = node("scale", "y", {"scale": 2, "bias": 1}, x="h")
    borrowed = {"b": {"op": "seed", "ref": "b"}}
    return [
        dense_graph(inputs={"w": b64(W), "b": {"dtype": "float32", "data": B.tolist()}}),
        dense_graph(backward="y", outputs={"slope": "w@GRAD", "y": "y"}),
        dense_graph(inputs=borrowed, nodes=[inner, noisy]),
        dense_graph(inputs={"b": B.tolist(), "w": "NaN"}, nodes=[inner, scaled]),
    ]


@pytest.mark.slow
@pytest.mark.timeout(240 + CASES // 4)
def test_no_mutation_gets_a_500(clean):
    store(clean, "seed", dense_graph())
    chance, stored = random.Random(0), 0
    x = {"inputs": {"x": X.tolist()}}
    for _ in range(CASES):
        body = mutate_document(chance.choice(seeds()), chance)
        replies = [clean.http.put("/ops/mutant", content=body)]
        if replies[0].is_success:
            stored += 1
            replies += [clean.http.post(f"/ops/{n}", json=x) for n in ("mutant", "mutant_grad")]
            paths = ("/ops/mutant/weights", "/v2/models/mutant/config", "/v2/models/mutant_grad")
            replies += map(clean.http.get, paths)
        assert max(reply.status_code for reply in replies) < 500, (body, clean.log[-3000:])
    assert stored > CASES // 50
