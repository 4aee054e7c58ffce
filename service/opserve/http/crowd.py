"""When requests crowd the event loop, each API key's go on one at a time, between everyone else's.

Otherwise one step of the loop would handle a request from every connection, and a health check or
another key's call would wait for them all.
"""

import asyncio
import time

from opserve.calls.turns import Turns
from opserve.http.exchange import Exchange

CROWD = 256  # requests in progress
_LONG_STEP_SECONDS = 0.02
_STEPS_TO_ACCEPT = 3  # of the event loop, before a new connection is counted
_MOST_WAITS = 64  # so that a steady stream of connections cannot hold a request back for ever

_turns = Turns()
_step_began: list[float] = []  # when this step of the loop met its first request, if it has


def is_crowded(exchange: Exchange) -> bool:
    connection, now = exchange.connection, time.monotonic()
    if not _step_began:
        _step_began.append(now)
        connection.loop.call_soon(_step_began.clear)
    return (
        now - _step_began[0] > _LONG_STEP_SECONDS
        or _turns.is_taken(exchange.team.owner)
        or len(connection.tasks) > CROWD
    )


async def wait_for_turn(exchange: Exchange) -> None:
    """The loop accepts one connection in each step, and a health check may be behind thousands of
    them. So a turn also waits while connections keep coming, to keep those steps short."""
    connections = exchange.connection.connections
    await _turns.take(exchange.team.owner)
    try:
        for _ in range(_MOST_WAITS):
            before = len(connections)
            for _ in range(_STEPS_TO_ACCEPT):
                await asyncio.sleep(0)
            if len(connections) <= before:
                return
    finally:
        _turns.pass_on(exchange.team.owner)
