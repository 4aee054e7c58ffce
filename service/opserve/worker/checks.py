"""Check a call at a new shape, by lowering it. Its run then finds the program ready to plan."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import CancelledError

from opserve.problems import ProblemError, too_large
from opserve.protocol.jobs import LEAST_COST, Answer, CheckCall, Checked
from opserve.worker.executables import STEP_BYTES, Executables
from opserve.worker.fibers import Fiber, Steps
from opserve_kernels.compiler.program import Program

# Rough speeds of one CPU core. They are used to estimate jobs' costs, and to spread them over the
# workers.
BYTES_PER_SECOND = 4e9
FLOPS_PER_SECOND = 5e10
SECONDS_PER_STEP = 1e-6
SECONDS_PER_TENSOR = 5e-6  # Python's overhead for each input and result


class Checker:
    def __init__(self, executables: Executables) -> None:
        self._executables = executables
        self._held: dict[Fiber, int] = {}  # the bytes of each check that is on a thread now

    def answer(self, fiber: Fiber) -> Steps[Answer]:
        if not fiber.job.is_long:  # it takes less time than a switch to another thread and back
            return self._check(fiber.job, None)
        work = functools.partial(self._check_in_budget, fiber)
        future = self._executables.in_background(fiber.team, "check", work, fiber.job.structure)
        try:
            yield future
            return future.result()
        finally:
            del future  # its exception's traceback leads back here, and would keep the steps

    def _check_in_budget(self, fiber: Fiber) -> Answer:
        """A short request can lower to a great many steps. This stops if its call ends."""
        limit, began = fiber.job.max_inflight_bytes, time.thread_time()

        def on_steps(count: int) -> None:
            if fiber.is_over:
                raise CancelledError
            own = self._held[fiber] = self._held[fiber] + count * STEP_BYTES
            if own > limit:
                raise too_large("memory", limit, "bytes for one call", "max-inflight-bytes", own)
            if count and (held := sum(self._held.copy().values())) > limit:
                raise ProblemError(
                    "overloaded",
                    f"other calls hold {held - own} of the {limit} bytes that may be in flight "
                    f"(--max-inflight-bytes), and this one needs {own}; try again shortly",
                )

        self._held[fiber] = fiber.job.inflight_bytes
        try:
            on_steps(0)
            return self._check(fiber.job, on_steps)
        finally:
            del self._held[fiber]
            fiber.other_seconds = time.thread_time() - began

    def _check(self, job: CheckCall, on_steps: Callable[[int], None] | None) -> Answer:
        executables = self._executables
        with executables.collector.no_searches():
            if job.is_dry_run:
                lowered, lowering = executables.lower(job.structure, job.attrs, on_steps)
                program, specs = lowered.program, lowering.specs()
            else:
                program = executables.find_or_lower(job.structure, job.attrs, on_steps).program
                specs = {name: tensor.spec for name, tensor in program.results.items()}
            try:
                executables.check_size(program, job.max_result_bytes)
                if (flops := program.flops) > job.max_flops:
                    raise too_large("matrix products", job.max_flops, "flops", "max-flops", flops)
            except ProblemError:
                executables.lowered.discard(job.structure)
                raise
            executables.collector.after_compiling(len(program.steps))
        return Answer(found=Checked(specs, _cost(program)))


def _cost(program: Program) -> float:
    """Estimate the seconds that a run takes, not counting compilation."""
    return (
        LEAST_COST
        + program.bytes_touched / BYTES_PER_SECOND
        + program.flops / FLOPS_PER_SECOND
        + len(program.steps) * SECONDS_PER_STEP
        + (len(program.inputs) + len(program.results)) * SECONDS_PER_TENSOR
    )
