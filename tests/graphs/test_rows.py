"""A batch is allowed only where each call keeps its bits, and is allowed for ordinary models."""

import os
import random
from collections import Counter

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

from opserve_kernels.errors import OpError
from opserve_kernels.ir.tensor import Storage, layout_of
from opserve_kernels.rows.proof import RowsMixError, row_digest
from opserve_kernels.rows.views import Share, View, through_copy
from tests.graphs import support as graphs
from tests.graphs.row_graphs import RowGraph
from tests.onnx.support import TINY, Imported, noise, parsed, tiny
from tests.onnx.test_models import MINILM, tokens

CASES = int(os.environ.get("BATCH_CASES", 800))
CASES_PER_FORM = 4


def digest_of(program, attrs, stacked, rows):
    try:
        return row_digest(program, attrs, stacked, rows)
    except RowsMixError:
        return None


def try_a_batch(seed, backend):
    """Run a random graph's calls alone and together. Returns what was found."""
    graph, rng = RowGraph(seed // CASES_PER_FORM, seed), np.random.default_rng(seed)
    counts = rng.choice([1, 1, 2, 3, 4, 9], rng.integers(2, 5)).tolist()
    shared = graph.draw(rng, [name for name in graph.inputs if name not in graph.stacked], 0)
    calls = [shared | graph.draw(rng, graph.stacked, rows) for rows in counts]
    batch = shared | {n: np.concatenate([call[n] for call in calls]) for n in graph.stacked}
    try:
        programs = [
            graphs.checked(graph.nodes, inputs, graph.outputs, graph.backward)
            for inputs in (batch, *calls)
        ]
    except OpError:
        return "not valid"
    whole, *own = (
        digest_of(*program, graph.stacked, rows)
        for program, rows in zip(programs, (sum(counts), *counts), strict=True)
    )
    if whole is None or whole not in own:
        return "mixed" if graph.touches_rows else "not shown"
    (together,) = graphs.run_program(backend, *programs[0], batch).values()
    parts = np.split(together, np.cumsum(counts[:-1]))
    for digest, program, inputs, part in zip(own, programs[1:], calls, parts, strict=True):
        if digest == whole:
            (alone,) = graphs.run_program(backend, *program, inputs).values()
            assert (part.shape, part.tobytes()) == (alone.shape, alone.tobytes()), seed
    return "batched"


@pytest.mark.parametrize("cases", [60, pytest.param(CASES, marks=pytest.mark.slow)])
def test_random_graphs_agree_to_the_bit_batched_and_alone(cases):
    found = Counter(try_a_batch(seed, graphs.backend("llvm", 2)) for seed in range(cases))
    print(dict(found))
    assert found["batched"] > cases / 3
    assert found["mixed"] > 0
    assert found["not shown"] < found["batched"] / 10


def places(view):
    found = np.array(view.offset)
    for size, stride in reversed(view.layout):
        found = found[..., np.newaxis] + stride * np.arange(size)
    return found.ravel()


def test_a_view_of_a_copy_names_the_elements_that_were_copied():
    chance, found = random.Random(0), Counter()
    source, copy = (Share(Storage(number, "int64", 10**6), 0) for number in (1, 2))

    def random_view(share, strides, offset):
        shape = tuple(chance.choices([1, 2, 3, 4, 6], k=chance.randint(1, 3)))
        return View(share, offset, layout_of(shape, tuple(chance.choices(strides, k=len(shape)))))

    for _ in range(20_000):
        copied = random_view(source, [0, 1, -1, 5, 40, -300], 5000)
        view = random_view(copy, [0, 1, 1, 2, 3, 4, 6, 12, -1, -2, -4], chance.randrange(12))
        if places(view).min() >= 0 and places(view).max() < len(places(copied)):
            seen = through_copy(view, copied)
            expected = places(copied)[places(view)] if seen.share == source else places(view)
            assert np.array_equal(places(seen), expected), (view, copied)
            found[seen.share] += 1
    assert found[source] > found[copy] > 100


def digests_of_model(model, inputs, counts):
    imported = Imported(model)
    attrs = [imported.op.parse_attrs(())]
    for rows in counts:
        given = {name: np.resize(x, (rows, *x.shape[1:])) for name, x in inputs.items()}
        yield digest_of(imported.program(given), attrs, list(inputs), rows)


def can_batch(model, inputs):
    digests = set(digests_of_model(model, inputs, (1, 2, 4)))
    return len(digests) == 1 and None not in digests


@pytest.mark.parametrize("name", TINY)
def test_an_exported_model_batches(name):
    model, (inputs, _) = tiny(name)
    assert can_batch(model, inputs)


@pytest.mark.slow  # it downloads a model
def test_minilm_as_published_batches():
    assert can_batch(onnx.load(hf_hub_download(MINILM, "onnx/model.onnx")), tokens(1, 12))


COUNT = "s = Shape(x)  n = Gather(s, zero)"
PLACES = f"{COUNT}  places = Range(zero, n, one)"
FLAT = "flat = Reshape(x, any)  c = Unsqueeze(rows, last)  first = Mul(c, four)"
BY_SHAPE = {
    "zeros like the input": ("s = Shape(x)  z = ConstantOfShape(s)  y = Add(x, z)", True),
    "over the count": (f"{COUNT}  f = Cast<to=1>(n)  y = Div(x, f)", False),
    "plus the place": (
        f"{PLACES}  f = Cast<to=1>(places)  c = Unsqueeze(f, last)  y = Add(x, c)",
        False,
    ),
    "a table by place": (f"{PLACES}  t = Gather(table, places)  y = Add(x, t)", False),
    "a table's start": (
        f"{COUNT}  end = Unsqueeze(n, last)  t = Slice(table, origin, end)  y = Add(x, t)",
        False,
    ),
    "its own row, flattened": (
        f"{PLACES}  rows = Identity(places)  {FLAT}  at = Add(first, within)  y = Gather(flat, at)",
        True,
    ),
    "the row before, flattened": (
        f"{PLACES}  rows = Sub(places, one)  {FLAT}  at = Add(first, within)  y = Gather(flat, at)",
        False,
    ),
    "into the row before": (
        f"{PLACES}  rows = Identity(places)  {FLAT}  at = Sub(first, within)  y = Gather(flat, at)",
        False,
    ),
    "half of the next row": (
        f"{COUNT}  u = Unsqueeze(x, origin)  both = Concat<axis=0>(u, u)  flat = Reshape(both, any)"
        "  size = Mul(n, four)  end = Add(size, two)  part = Slice(flat, two, end)"
        "  y = Reshape(part, s)",
        False,
    ),
    "summed in another order alone": (
        "t = Transpose(x)  q = Squeeze(t)  total = ReduceSum(q, origin)  c = Reshape(total, column)"
        "  y = Add(x, c)",
        False,
    ),
    "the last row": ("r = Gather(x, last)  y = Add(x, r)", False),
}


@pytest.mark.parametrize(("nodes", "expected"), BY_SHAPE.values(), ids=BY_SHAPE)
def test_a_model_that_reads_its_number_of_rows(nodes, expected):
    numbers = {"zero": 0, "one": 1, "four": 4, "origin": [0], "any": [-1], "last": [-1]}
    numbers |= {"two": [2], "column": [-1, 1]}
    text = f"g (float[n, 4] x) => (float[n, 4] y) {{ {nodes} }}"
    model = parsed(text, table=noise(8, 4), within=[3, 2, 1, 0], **numbers)
    assert can_batch(model, {"x": noise(1, 4)}) == expected
