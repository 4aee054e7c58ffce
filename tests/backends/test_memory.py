"""What the back ends hold beyond a plan's arena is small, or is declared for workers to count."""

import gc
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest

from opserve.problems import ProblemError
from opserve.protocol.jobs import Uses, pack_structure
from opserve.worker import executables
from opserve_kernels import OpError
from opserve_kernels.backends import base, open_backend
from opserve_kernels.backends.llvm import tiling
from opserve_kernels.cache import Cache, cached
from opserve_kernels.compiler.program import Program
from opserve_kernels.dtypes import spec_of
from opserve_kernels.execute import execute
from opserve_kernels.host import private_memory
from opserve_kernels.ir.builder import Builder
from tests.graphs.support import OPS, backend, checked, flat, node, parsed

MIB = 1 << 20


def compile_in(worker, nodes, inputs, outputs, **options):
    graph, attrs = parsed(nodes, outputs)
    specs = {name: spec_of(array) for name, array in inputs.items()}
    values = pickle.dumps([each.model_dump(exclude_unset=True) for each in attrs])
    structure = pack_structure(graph, specs, Uses({}, {}))
    return structure, worker.compile(structure, values, **options)


def chain(length, op="relu"):
    return [node(op, f"v{n}", f"v{n + 1}") for n in range(length)], {"v0": np.ones(4, "f4")}


def test_a_cache_counts_a_part_once_and_until_its_last_holder_goes():
    cache = Cache(100)
    for key in "abc":
        cache.put(key, key, 10, {"shared": 60})
    assert [cache.get(key) for key in "abc"] == list("abc")
    cache.put("d", "d", 10, {"own": 15})
    assert [cache.get(key) for key in "abcd"] == [None, None, "c", "d"]
    cache.put("e", "e", 75)
    assert [cache.get(key) for key in "cde"] == [None, "d", "e"]
    cache.put("heavy", "heavy", 10, {"huge": 1000})
    assert [cache.get(key) for key in ("d", "e", "heavy")] == [None, None, "heavy"]
    cache.put("f", "f", 100)
    assert [cache.get(key) for key in ("heavy", "f")] == [None, "f"]


def test_a_worker_frees_the_kernels_that_its_cache_has_no_room_for(monkeypatch):
    room, codes = 650 << 10, []
    monkeypatch.setattr(executables, "CACHED_BYTES", room)
    for name in ("compile_kernel", "_prepared"):
        uncached = getattr(tiling, name).__wrapped__
        monkeypatch.setattr(tiling, name, cached(1, lambda *_: 1)(uncached))
    worker = executables.Executables(backend("llvm"), OPS, 1 << 30)
    for length in range(1, 9):
        _, compiled = compile_in(worker, *chain(length), [f"v{length}"])
        codes += map(weakref.ref, compiled.binding.executable.code)
    alive = [code() for code in codes if code()]
    assert len(codes) == 8
    assert 2 <= len(alive) <= 3
    assert sum(code.nbytes for code in alive) < room


def test_small_programs_fill_a_third_of_a_workers_cache(monkeypatch):
    monkeypatch.setattr(executables, "CACHED_BYTES", 3 * MIB)
    worker = executables.Executables(backend("numpy"), OPS, 1 << 30)
    nodes = [node("relu", "x", "y")]
    made = [compile_in(worker, nodes, {"x": np.ones(n, "f4")}, ["y"]) for n in range(1, 100)]
    held = sum(compiled.own_bytes for structure, compiled in made if worker.find(structure))
    assert 0.9 * MIB < held <= MIB


@pytest.mark.parametrize("name", ["llvm", "simulated"])
def test_one_graphs_kernels_are_limited(monkeypatch, name):
    monkeypatch.setattr(base, "MAX_KERNEL_BYTES", 100 << 10)
    nodes, inputs = chain(64)
    backend(name).compile(checked(nodes, inputs, ["v64"])[0])  # which has one kernel four times
    with pytest.raises(OpError, match="different kernels take at most 102400 bytes"):
        backend(name).compile(checked(nodes, inputs, ["v1", "v64"])[0])


def test_a_programs_own_constants_count_and_a_stored_ops_do_not():
    def own_bytes(values):
        builder = Builder()
        program = Program({}, {"out": builder.copy(builder.constant(values))}, builder.steps)
        binding = executables.Binding(backend("numpy").compile(program), {})
        return executables.Compiled(binding, [], b"", [], {}, set(), set(), None, 0).own_bytes

    assert own_bytes(np.zeros(4 * MIB, "u1")) > 4 * MIB
    assert own_bytes(np.frombuffer(bytes(4 * MIB), "u1")) < MIB


def test_a_worker_judges_a_run_by_its_own_back_end():
    """The run's check may have gone to a worker that holds less."""
    nodes = [
        node("matmul", "x y", "wide"),
        node("softmax", "wide", "p"),
        node("matmul", "p x", "z"),
    ]
    inputs = {"x": np.ones((2, 1024, 8), "f4"), "y": np.ones((2, 8, 1024), "f4")}
    in_tiles, plain = (executables.Executables(backend(n), OPS, 1 << 30) for n in ("llvm", "numpy"))
    structure, compiled = compile_in(in_tiles, nodes, inputs, ["z"], max_result_bytes=MIB)
    assert in_tiles.find_or_lower(structure, b"") is compiled  # as a batch's proof asks for it
    with pytest.raises(ProblemError, match="at most 1048576 bytes held at once"):
        compile_in(plain, nodes, inputs, ["z"], max_result_bytes=MIB)


def test_a_gpus_copy_of_an_expanded_operand_counts():
    nodes = [node("expand", "y", "wide", shape=[65536, 1024]), node("matmul", "x wide", "out")]
    inputs = {"x": np.ones((2, 65536), "f4"), "y": np.ones((1, 1024), "f4")}
    roomy, tight = (executables.Executables(backend("simulated"), OPS, n) for n in (1 << 30, MIB))
    assert compile_in(roomy, nodes, inputs, ["out"])[1].held_bytes > 256 * MIB
    with pytest.raises(ProblemError, match="--max-result-bytes"):
        compile_in(tight, nodes, inputs, ["out"])


@pytest.mark.parametrize("name", ["llvm", "numpy"])
def test_a_paused_run_keeps_only_its_own_part_of_a_larger_arena(name):
    cpu, inputs = open_backend(name, threads=1), {"x": np.ones((64, 64), "f4")}
    program, attrs = checked([node("softmax", "x", "y", axis=0)], inputs, ["y"])
    executable, pause, out = cpu.compile(program), np.ones(1, "u1"), np.empty(4096, "f4")
    arena = cpu.take_arena(64 * MIB)
    arena[:] = 1
    cpu.give_back(arena)
    gc.collect()
    before, run = private_memory(), executable.run(attrs, [inputs["x"].ravel(), out], pause)
    next(run)
    assert before - private_memory() > 56 * MIB
    pause[0] = 0
    assert not list(run)
    assert (out == 1 / 64).all()


def gather(builder, x):
    index = builder.fill(0, "int32", (1, 4096, 1))
    return builder.gather(builder.expand(x, (1, 1, 1024)), index)


def scatter(builder, x):
    updates = builder.expand(builder.convert(x, "float32"), (1, 4096, 512))
    return builder.scatter(updates, builder.fill(0, "int32", (1, 4096, 1)), 2)


def top_k(builder, x):
    keys = builder.reshape(builder.convert(x, "int64"), (1, 1))
    return builder.top_k(builder.expand(keys, (2048, 1024)), 1)


def long_formula(builder, x):
    def formula(x):
        for n in range(400):
            x = x + n
        return x

    return builder.map(formula, builder.convert(x, "float64"), shape=(1, 1, 16384))


@pytest.mark.parametrize("record", [gather, scatter, top_k, long_formula])
def test_numpys_temporaries_are_small_and_declared(record):
    builder = Builder()
    x = builder.tensor("uint8", (1, 1, 1))
    out = record(builder, x)
    executable = backend("numpy", 1).compile(Program({"x": x}, {"out": out}, builder.steps))
    arrays = {"x": np.ones(1, "u1")}, flat({"out": np.empty(out.shape, out.dtype)})
    tracemalloc.start()
    try:
        execute(executable, [], *arrays)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12 * MIB
    assert peak < executable.temporary_bytes
