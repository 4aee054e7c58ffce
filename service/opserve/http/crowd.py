"""Keep the event loop fair between API keys when many requests are in progress.

Each key's requests then proceed one at a time, alternating with other keys'. Otherwise one
iteration of the loop would handle a request from every connection, and a health check or another
key's call would wait for them all.
"""

import asyncio
import time

from opserve.http.exchange import Exchange
from opserve.turns import Turns

CROWD = 256  # requests in progress
_LONG_STEP_SECONDS = 0.02
_STEPS_TO_ACCEPT = 3  # iterations of the event loop before a new connection is counted
_MOST_WAITS = 64  # so that a steady stream of connections cannot hold a request back for ever

_turns = Turns()
_step_began: list[float] = []  # when this iteration of the loop saw its first request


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
    """Wait until this request may proceed.

    The loop accepts one connection per iteration, and a health check may be queued behind
    thousands. So requests also wait while connections keep arriving, which keeps the iterations
    short.
    """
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
