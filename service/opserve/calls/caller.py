"""Who is asking, and the memory and time that their request may use."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from opserve.memory import Arena
from opserve.pool.base import Pool
from opserve.pool.ticket import Outcome, Ticket
from opserve.problems import ProblemError

logger = logging.getLogger(__name__)


@asynccontextmanager
async def deadline(seconds: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        detail = f"timeout: there was no result within {seconds:g} s"
        raise ProblemError("deadline_exceeded", detail) from None


class Caller(NamedTuple):
    owner: str  # stands for the API key
    request_id: str
    arena: Arena

    async def submit(self, pool: Pool, ticket: Ticket) -> Outcome:
        outcome = await pool.submit(ticket)
        if outcome.answer.problem is None:
            return outcome
        code, detail, members = outcome.answer.problem
        if code == "internal" and outcome.device:  # a traceback, which is for the log alone
            logger.error("a worker failed: %s", detail, extra={"request_id": self.request_id})
            detail = "the worker failed; the log has the cause under this request's id"
        raise ProblemError(code, detail, members)
