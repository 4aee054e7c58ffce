"""Learning rates, as functions of the number of steps that have been applied."""

from collections.abc import Callable

from opserve_client._errors import invalid

Schedule = Callable[[int], float]


def warmup_then_decay(peak: float, steps: int, warmup: int = 0) -> Schedule:
    """A schedule that rises linearly to `peak` in `warmup` steps, and falls to 0 at `steps`."""
    if not 0 <= warmup < steps:
        raise invalid(f"warmup: expected a number from 0 to under steps, {steps}, got {warmup}")

    def rate(done: int) -> float:
        if done < warmup:
            return peak * min(1, (done + 1) / warmup)
        return peak * max(0, steps - done) / (steps - warmup)

    return rate
