"""A run that is paused between tiles, by a byte that another thread sets."""

import threading

import numpy as np
import pytest

from tests.graphs.support import backend, checked, flat, node, run_executable
from tests.ops.accuracy import assert_same_bits

NODES = [
    node("matmul", "x w", "product"),
    node("gelu", "product", "hidden"),
    node("softmax", "hidden", "shares"),
    node("sum", "shares", "total", axis=0),
]
RANDOM = np.random.default_rng(0)
INPUTS = {"x": RANDOM.random((2000, 96), np.float32), "w": RANDOM.random((96, 520), np.float32)}

on_the_cpu = pytest.mark.parametrize(("name", "threads"), [("llvm", 1), ("llvm", 3), ("numpy", 1)])


def compiled(name, threads, outputs):
    program, attrs = checked(NODES, INPUTS, outputs)
    return backend(name, threads).compile(program), attrs


@on_the_cpu
def test_a_run_that_is_paused_for_others_goes_on_to_the_same_bits(name, threads):
    executable, attrs = compiled(name, threads, ["shares", "total"])
    expected = run_executable(executable, attrs, INPUTS)
    pause, is_over, partly_done = np.zeros(1, np.uint8), threading.Event(), 0

    def interrupt():
        while not is_over.wait(0.0002):
            pause[0] = 1

    threading.Thread(target=interrupt).start()
    try:
        for _ in range(1000):  # until some pause has come in the middle of a task
            got = {key: np.full_like(array, np.nan) for key, array in expected.items()}
            for _ in executable.run(attrs, [*flat(INPUTS).values(), *flat(got).values()], pause):
                partly_done += 0 < np.isnan(got["shares"]).sum() < got["shares"].size
                if partly_done == 1:
                    run_executable(executable, attrs, {key: -a for key, a in INPUTS.items()})
                    partly_done += 1
                pause[0] = 0
            assert_same_bits(got, expected)
            if partly_done:
                break
    finally:
        is_over.set()
    assert partly_done


@on_the_cpu
def test_a_stopped_run_does_no_more_work(name, threads):
    executable, attrs = compiled(name, threads, ["shares"])
    out = np.full(2000 * 520, np.nan, np.float32)
    run = executable.run(attrs, [*flat(INPUTS).values(), out], np.ones(1, np.uint8))
    next(run)
    run.close()
    assert np.isnan(out).all()


def test_the_arena_is_reused_until_it_is_trimmed():
    cpu = backend("llvm", 1)
    executable, attrs = compiled("llvm", 1, ["total"])
    run_executable(executable, attrs, INPUTS)
    arena = cpu.take_arena(0)
    assert arena.size >= executable.plan.arena_bytes > 4_000_000
    cpu.give_back(arena)
    run_executable(executable, attrs, INPUTS)
    assert cpu.take_arena(0) is arena
    cpu.give_back(arena)
    cpu.trim()
    assert cpu.take_arena(0).size < 4_000_000
