"""What the kernels package raises, and how its messages quote a caller's text."""

import difflib
import reprlib
from collections.abc import Iterable, Sequence


class OpError(ValueError):
    """A tensor, attribute, shape or graph is wrong. The message names the cause."""


class NotANumberError(OpError):
    """A run that was asked to look for NaNs found one. The message names its node."""


class BackendError(RuntimeError):
    """A back end cannot run on this machine. The message says what is missing."""


class DeviceLostError(RuntimeError):
    """The device's context is beyond repair, so the process must be replaced."""


_MOST_LISTED = 32  # names in one message
_QUOTER = reprlib.Repr()
_QUOTER.maxstring = _QUOTER.maxother = 80
_QUOTER.maxlevel = 2


def quote(value: object) -> str:
    """A short, escaped form of a caller's value, safe in messages and logs."""
    return _QUOTER.repr(value)


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more


def unknown_name(kind: str, name: str, known: Iterable[str], advice: str = "") -> str:
    """`advice` takes the place of the list of known names."""
    known = list(known)
    close = difflib.get_close_matches(name[:80], known, n=1)
    hint = f" (did you mean {quote(close[0])}?)" if close else ""
    choices = f"expected one of {listed(known)}" if known else f"it takes no {kind}s"
    return f"unknown {kind} {quote(name)}{hint}; {advice or choices}"
