"""What `opserve check` prints about one output."""

import numpy as np

from opserve_client.wire.message import Array
from opserve_kernels.checking.compare import Comparison, ulp

_WORST_SHOWN = 5


def worst_first(result: Comparison, count: int) -> Array:
    """The elements' flat indices, sorted by error as a share of their tolerance, largest first."""
    erring = np.flatnonzero(result.error)
    error, allowed = result.error.flat[erring], result.allowed.flat[erring]
    with np.errstate(all="ignore"):
        used = np.where(np.isinf(error), np.inf, error / allowed)
    if len(used) > count:
        chosen = np.sort(np.argpartition(-used, count)[:count])
        erring, used = erring[chosen], used[chosen]
    return erring[np.argsort(-used, kind="stable")]


def _largest_errors(result: Comparison) -> str:
    is_measured = np.isfinite(result.error) & (result.error > 0)
    error, truth = result.error[is_measured], result.truth[is_measured]
    with np.errstate(all="ignore"):
        relative = error[truth != 0] / np.abs(truth[truth != 0])
        ulps = error / ulp(truth, result.dtype)
    text = (
        f"largest error: absolute {error.max(initial=0):.3g}, "
        f"relative {relative.max(initial=0):.3g}, {ulps.max(initial=0):.3g} ULP"
    )
    unmeasured = np.count_nonzero(np.isinf(result.error))
    return f"{text}; and {unmeasured} where one side is NaN or infinite" if unmeasured else text


def _worst_elements(result: Comparison) -> list[str]:
    digits = 17 if result.dtype == "float64" else 9  # enough to tell any two values apart
    exact = [*result.inputs.values(), result.got, result.truth]
    rows = [["index", *result.inputs, "yours", "reference", "error", "allowed", ""]]
    wrong = result.wrong
    for flat in worst_first(result, _WORST_SHOWN):
        if wrong.flat[flat] or not wrong.any():
            rows.append(
                [
                    str([int(i) for i in np.unravel_index(flat, result.got.shape)]),
                    *(f"{float(array.flat[flat]):.{digits}g}" for array in exact),
                    *(f"{array.flat[flat]:.3g}" for array in (result.error, result.allowed)),
                    "wrong" if wrong.flat[flat] else "",
                ]
            )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] if rows[1:] else []


def describe(name: str, result: Comparison) -> str:
    wrong, size = np.count_nonzero(result.wrong), result.got.size
    verdict = f"{wrong} of {size} elements wrong" if wrong else f"all {size} elements agree"
    lines = [f"{name}: {result.dtype} {list(result.got.shape)}, {verdict}", _largest_errors(result)]
    if result.doubt:
        lines.append(f"the draws are wrong as a whole: {result.doubt}")
    is_blind = (result.truth != 0) & (np.abs(result.truth) <= result.allowed)
    if not result.inputs and not wrong and 2 * np.count_nonzero(is_blind) > size:
        lines.append("this says little: most of these sums cancel so far that 0 would pass too")
    if result.excused:
        lines.append(f"{result.excused} NaN let pass: Paddle has NaN there, and opserve the limit")
    return "\n  ".join([*lines, *_worst_elements(result)])
