"""The back-off and the fair queue, by themselves."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opserve.pool.health import Backoff
from opserve.pool.ticket import FairQueue


def test_the_wait_doubles_to_a_cap_and_useful_work_resets_it():
    backoff = Backoff()
    waits = [backoff.after_death(was_useful=False) for _ in range(40)]
    assert waits[:5] == pytest.approx([0.1, 0.2, 0.4, 0.8, 1.6])
    assert waits[-1] == 30
    assert backoff.is_crash_looping
    assert backoff.after_death(was_useful=True) == 0
    assert not backoff.is_crash_looping


ONE_ORDER_OF_SIZE = st.lists(st.floats(0.002, 0.012), min_size=2)


@given(ONE_ORDER_OF_SIZE, ONE_ORDER_OF_SIZE)
def test_two_waiting_keys_get_equal_time_in_their_own_order(first, second):
    """Golestani's bound: their service differs by at most the largest job of each."""
    queue, waiting, served = FairQueue(), {}, {"first": 0, "second": 0}
    for owner, costs in (("first", first), ("second", second)):
        waiting[owner] = [SimpleNamespace(owner=owner, cost=cost) for cost in costs]
        for ticket in waiting[owner]:
            queue.push(ticket)
    assert queue.cost == pytest.approx(sum(first) + sum(second))
    while all(waiting.values()):
        ticket = queue.pop()
        assert ticket is waiting[ticket.owner].pop(0)
        served[ticket.owner] += ticket.cost
        assert abs(served["first"] - served["second"]) <= max(first) + max(second)
