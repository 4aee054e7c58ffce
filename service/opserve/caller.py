"""Who is asking, and the memory that their request may use."""

from typing import NamedTuple

from opserve.memory import Lease
from opserve.pool.partials import PartialsReader
from opserve.teams import Team


class Caller(NamedTuple):
    team: Team
    request_id: str
    lease: Lease
    read_kernels: PartialsReader | None = None  # is given each line of a profile as it comes
