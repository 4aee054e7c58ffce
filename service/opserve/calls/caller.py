"""Who is asking, and the memory that their request may use."""

import logging
from typing import NamedTuple

from opserve.memory import Arena
from opserve.pool.base import Pool
from opserve.pool.ticket import Outcome, Ticket
from opserve.problems import ProblemError

logger = logging.getLogger(__name__)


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
