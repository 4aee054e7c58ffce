"""The true outputs of a random op, given the mask or noise that another generator drew."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from opserve_kernels.dtypes import HostArray
from opserve_kernels.local import run

Attrs = Mapping[str, Any]

_LOG_ODDS = math.log(2e9)  # a sound generator fails a test of its counts once in 10⁹ times


class Randomness(NamedTuple):
    output: str  # the one that holds the draws
    nearest_valid: Callable[[HostArray, HostArray, Attrs], HostArray]  # x, drawn
    apply: Callable[[HostArray, HostArray, Attrs], HostArray]  # x, drawn
    doubt: Callable[[HostArray, HostArray, Attrs, float], str | None]  # x, drawn, their rounding


def _chance_range(count: int, chance: float) -> tuple[float, float]:
    """Where a binomial count lies, by Bernstein's inequality."""
    variance = count * chance * (1 - chance)
    margin = math.sqrt(2 * variance * _LOG_ODDS) + 2 * _LOG_ODDS / 3 if variance else 0
    return count * chance - margin, count * chance + margin


def _dropped(x: HostArray, mask: HostArray, attrs: Attrs) -> HostArray:
    kept = run("dropout_grad", {"mask": mask != 0, "out_grad": x}, attrs)["x_grad"]
    return kept if attrs["is_test"] else np.where(mask != 0, kept, 0)


def _doubt_mask(_x: HostArray, mask: HostArray, attrs: Attrs, _rounding: float) -> str | None:
    least, most = _chance_range(mask.size, 1 - attrs["p"])
    if least <= (kept := np.count_nonzero(mask)) <= most:
        return None
    return (
        f"it keeps {kept} of {mask.size}, where p={attrs['p']} keeps about {(least + most) / 2:.0f}"
    )


def _valid_noise(x: HostArray, noise: HostArray, attrs: Attrs) -> HostArray:
    return np.where(x < 0, np.fmax(np.fmin(noise, attrs["upper"]), attrs["lower"]), 1)


def _doubt_noise(x: HostArray, noise: HostArray, attrs: Attrs, rounding: float) -> str | None:
    slopes, lower, upper = noise[x < 0], attrs["lower"], attrs["upper"]
    for share in (0.25, 0.5, 0.75):
        quantile = lower + share * (upper - lower)
        least, most = _chance_range(slopes.size, share)
        surely = np.count_nonzero(slopes < quantile * (1 - rounding))
        perhaps = np.count_nonzero(slopes <= quantile * (1 + rounding))
        if surely > most or perhaps < least:
            return (
                f"{surely} of {slopes.size} slopes are below {quantile:.4g}, where uniform ones "
                f"have about {share * slopes.size:.0f}"
            )
    return None


RANDOMNESS = {
    "dropout": Randomness("mask", lambda _x, mask, _a: (mask != 0) * 1.0, _dropped, _doubt_mask),
    "rrelu": Randomness("noise", _valid_noise, lambda x, noise, _: x * noise, _doubt_noise),
}
