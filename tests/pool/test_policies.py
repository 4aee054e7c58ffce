"""The back-off, the fair queue, the memory budget and a workspace's lock, by themselves."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opserve.pool.health import Backoff
from opserve.protocol.jobs import Run
from opserve.turns import Turns
from opserve.worker.budget import MemoryBudget
from opserve.worker.fair_queue import FairQueue
from opserve.worker.fibers import Fiber


def test_the_wait_doubles_to_a_cap_and_useful_work_resets_it():
    backoff = Backoff()
    waits = [backoff.after_death(was_useful=False) for _ in range(40)]
    assert waits[:5] == pytest.approx([0.1, 0.2, 0.4, 0.8, 1.6])
    assert waits[-1] == 30
    assert backoff.is_crash_looping
    assert backoff.after_death(was_useful=True) == 0
    assert not backoff.is_crash_looping


def fiber_of(team, cost):
    return Fiber(None, team, cost, Run(b"", b"", {}, {}, None), {}, {})


SLICES = st.lists(st.floats(0.0001, 0.01), min_size=2)


@given(SLICES, SLICES)
def test_two_waiting_teams_get_equal_time_in_their_own_order(first, second):
    """Goyal's bound: their service differs by at most the longest slice of each. The estimates are
    all the same, so only the time that was really used can explain it."""
    queue, waiting, served = FairQueue(), {}, {"first": 0, "second": 0}
    for team, slices in (("first", first), ("second", second)):
        waiting[team] = [(fiber_of(team, 1), seconds) for seconds in slices]
        for fiber, _ in waiting[team]:
            queue.push(fiber)
    while all(waiting.values()):
        fiber = queue.pop()
        expected, seconds = waiting[fiber.team].pop(0)
        assert fiber is expected
        queue.charge(fiber, seconds)
        served[fiber.team] += seconds
        assert abs(served["first"] - served["second"]) <= max(first) + max(second)


def test_a_team_gets_no_credit_for_having_been_idle():
    queue, busy, late, order = FairQueue(), fiber_of("busy", 1), fiber_of("late", 1), []
    queue.push(busy)
    for turn in range(120):
        if turn == 100:
            queue.push(late)
        order.append(fiber := queue.pop())
        queue.charge(fiber, 0.005)
        queue.push(fiber, keeps_place=True)
    assert order[100:].count(late) in (10, 11)


def test_a_job_waits_for_the_memory_of_paused_ones_and_a_small_one_passes():
    budget = MemoryBudget(1600)
    assert budget.try_take(1000)
    assert not budget.try_take(1000)
    waiting, abandoned = budget.wait_and_take(1000), budget.wait_and_take(200)
    granted, _ = next(waiting), next(abandoned)
    assert not budget.try_take(200)  # it would fit, and could keep the larger one out for ever
    assert budget.try_take(100)
    abandoned.close()
    assert not granted.done()
    budget.give_back(1000)
    assert granted.done()
    assert not budget.try_take(501)
    assert budget.try_take(500)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 3), st.none() | st.integers(0, 6))))
def test_readers_share_a_turn_writers_do_not_and_all_go_in_order(requests):
    turns, holding, begun = Turns(), [], []

    async def request(number, is_shared, steps):
        await turns.take("name", is_shared=is_shared)
        try:
            assert not holding or (is_shared and all(holding))
            begun.append(number)
            holding.append(is_shared)
            try:
                for _ in range(steps):
                    await asyncio.sleep(0)
            finally:
                holding.pop()
        finally:
            turns.pass_on("name")

    async def main():
        tasks = [asyncio.create_task(request(n, *r[:2])) for n, r in enumerate(requests)]
        for step in range(7):
            await asyncio.sleep(0)
            for task, (_, _, gives_up_at) in zip(tasks, requests, strict=True):
                if gives_up_at == step:
                    task.cancel()
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            assert outcome is None or isinstance(outcome, asyncio.CancelledError)

    asyncio.run(main())
    assert [n for n in begun if not requests[n][0]] == sorted(
        n for n in begun if not requests[n][0]
    )
    assert {n for n, request in enumerate(requests) if request[2] is None} <= set(begun)
    assert not turns.is_taken("name")
