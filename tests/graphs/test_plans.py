"""What a graph costs: kernels, compiling, dead work and memory."""

import numpy as np
import pytest

from opserve_kernels import OpError
from opserve_kernels.backends import open_backend
from opserve_kernels.backends.llvm.backend import compile_kernel
from opserve_kernels.cache import Cache
from opserve_kernels.errors import StoppedError
from opserve_kernels.graph import check
from opserve_kernels.graph.execute import execute
from tests.graphs.support import WatchedBackend, checked, node, run_graph, run_program
from tests.ops.accuracy import assert_same_bits

SHAPES = {"x": (64, 48), "row": (48,), "column": (64, 1), "one": (), "w": (48, 48)}
INPUTS = {
    name: np.asarray(np.random.default_rng(len(name)).uniform(0.1, 0.2, shape), "float32")
    for name, shape in SHAPES.items()
}


def watch(nodes, outputs, backward=None, **inputs):
    backend = WatchedBackend()
    run_graph(backend, nodes, INPUTS | inputs, outputs, backward)
    return backend


def chain(links, repeats):
    """Each link is an op, whatever it reads after the previous value, and its attributes."""
    nodes = [
        node(op, f"{f'v{number - 1}' if number else 'x'} {more}", f"v{number}", **attrs)
        for number, (op, more, attrs) in enumerate(links * repeats)
    ]
    return nodes, [f"v{len(nodes) - 1}"]


ELEMENTWISE = [
    ("add", "row", {}),
    ("gelu", "", {}),
    ("multiply", "column", {}),
    ("dropout", "", {"seed": 1}),
    ("add", "one", {}),
    ("rrelu", "", {"seed": 2}),
    ("label_smooth", "row", {}),
]


def test_a_chain_with_broadcast_operands_is_one_kernel_with_no_temporaries():
    backend = watch(*chain(ELEMENTWISE, 1))
    assert (len(backend.kernels), backend.peak_bytes) == (1, 0)


def test_a_backward_pass_fuses_with_its_forward_pass():
    nodes = [node("gelu", "x", "a"), node("dropout", "a", "b"), node("rrelu", "b", "c")]
    backend = watch(nodes, ["c", "x@GRAD"], "c")
    assert (len(backend.kernels), backend.peak_bytes) == (1, 0)


@pytest.mark.parametrize(
    ("links", "most_tensors"),
    [
        (ELEMENTWISE, 0),
        ([("mul", "w", {}), ("gelu", "", {})], 2),
        ([("softmax", "", {}), ("add", "x", {})], 2),
        (
            [("cast", "", {"dtype": "float16"}), ("gelu", "", {}), ("cast", "", {"dtype": "fp32"})],
            2,
        ),
    ],
    ids=["elementwise", "products", "reductions", "casts"],
)
def test_a_chain_ten_times_as_long_needs_no_more_memory(links, most_tensors):
    short, long = (watch(*chain(links, repeats)) for repeats in (20, 200))
    assert len(long.kernels) > 5 * len(short.kernels)
    assert long.peak_bytes <= short.peak_bytes <= most_tensors * INPUTS["x"].nbytes
    assert long.live_bytes == 0


@pytest.mark.parametrize("length", range(1, len(ELEMENTWISE) + 1))
def test_a_long_elementwise_chain_lives_in_its_result(length):
    assert watch(*chain(ELEMENTWISE[-length:], 30)).peak_bytes == 0


def test_only_what_is_needed_is_computed():
    nodes = [
        node("mul", "x w", "product"),
        node("one_hot", "bad", "rows", num_classes=2),
        node("gelu", "row", "small"),
    ]
    bad = np.array([5])
    backend = watch(nodes, ["small"], bad=bad)
    assert (len(backend.kernels), backend.products) == (1, 0)
    backend = watch(nodes, [], bad=bad)
    assert (backend.kernels, backend.products) == ([], 0)
    assert watch(nodes, ["w@GRAD"], "product", bad=bad).products == 1
    assert watch(nodes, ["w@GRAD", "x@GRAD", "product"], "product", bad=bad).products == 3
    with pytest.raises(OpError, match=r"node 1 \(one_hot\): x: .* got 5"):
        watch(nodes, ["rows"], bad=bad)


def training_step(n):
    """Every number that may change between steps is a function of n, and meets its edge cases."""
    return [
        node("dropout", "x", "dropped", p=[0.5, 0, 1, 0.25][n], seed=n * 2**62, offset=n),
        node("scale", "dropped", "scaled", scale=[1, 0, -2.5, 3][n], bias=-n),
        node("rrelu", "scaled", "leaky", lower=n / 8, upper=0.375, seed=n),
        node("label_smooth", "leaky", "smooth", epsilon=n / 3),
        node("sgd", "x x@GRAD", "plain", learning_rate=n / 10),
        node("adamw", "x x@GRAD x x", "p m v", learning_rate=n, step=10**n, beta1=n / 4),
    ]


def test_new_numbers_compile_nothing_and_give_the_values_of_a_fresh_plan(monkeypatch):
    backend, call = open_backend("llvm"), (INPUTS, ["smooth", "plain", "p", "m", "v"], "smooth")
    program, attrs = checked(training_step(0), *call)
    first = run_program(backend, program, attrs, INPUTS)
    compiled = compile_kernel.cache_info().misses
    for n in (1, 2, 3):
        cached, attrs = checked(training_step(n), *call)
        assert cached is program
        got = run_program(backend, cached, attrs, INPUTS)
        assert compile_kernel.cache_info().misses == compiled
        assert not any(np.array_equal(got[name], first[name]) for name in ("smooth", "p", "m"))
        with monkeypatch.context() as patch:
            patch.setattr(check, "_programs", Cache(check.CACHED_STEPS))
            fresh, attrs = checked(training_step(n), *call)
        assert fresh is not program
        assert_same_bits(got, run_program(backend, fresh, attrs, INPUTS))


def test_the_plan_cache_is_bounded_and_keeps_what_is_in_use(monkeypatch):
    monkeypatch.setattr(check, "_programs", Cache(200))

    def program(size):
        return checked([node("gelu", "x", "y")], {"x": np.ones(size)}, ["y"])[0]

    used, unused = program(1), program(2)
    for size in range(3, 50):
        program(size)
        assert program(1) is used
    assert program(2) is not unused


def test_a_run_stops_between_two_tasks_and_frees_its_memory():
    nodes, outputs = chain([("mul", "w", {})], 6)
    backend, flat = WatchedBackend(), {name: a.reshape(-1) for name, a in INPUTS.items()}
    with pytest.raises(StoppedError):
        execute(
            *checked(nodes, INPUTS, outputs),
            backend,
            flat,
            {},
            keep=outputs,
            should_stop=lambda: backend.products == 2,
        )
    assert (backend.products, backend.live_bytes) == (2, 0)
