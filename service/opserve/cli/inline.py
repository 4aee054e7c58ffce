"""Lists of numbers as people type them, or paste them from JSON, Python or NumPy's output."""

import math
import re
from typing import Any

from opserve.cli.inline_layout import bracketed
from opserve_client.wire import lists
from opserve_client.wire.message import Array, BareList, Memory, WireError, quote

_TOKEN = re.compile(r"[\[\]]|[^\s,\[\]]+")
_PLAIN = str.maketrans({"(": "[", ")": "]", "−": "-", '"': " ", "'": " "})
_WORDS = {"true": True, "false": False, "nan": "NaN", "-nan": "NaN"} | {
    f"{sign}{word}": f"{sign.strip('+')}Infinity"
    for sign in ("", "+", "-")
    for word in ("inf", "infinity")
}


def _number(name: str, token: str) -> Any:
    if token.lower() in _WORDS:
        return _WORDS[token.lower()]
    try:
        number = float(token)
    except ValueError:
        raise WireError(f"{name}: expected a number, got {quote(token)}") from None
    is_exact_integer = token.lstrip("+-").isdecimal() and math.isfinite(number)
    is_minus_zero = number == 0 and token.startswith("-")
    return int(token) if is_exact_integer and not is_minus_zero else number


def parse(name: str, text: str) -> BareList:
    """Commas or spaces separate the numbers, and the outer brackets may be left out.

    With no brackets, each line is a row.
    """
    text = bracketed(name, text.translate(_PLAIN))
    top: list[Any] = []
    open_lists = [top]
    for token in _TOKEN.findall(text):
        if token == "[":
            open_lists[-1].append(inner := list[Any]())
            open_lists.append(inner)
        elif token != "]":
            open_lists[-1].append(_number(name, token))
        elif open_lists.pop() is top:
            break
    if len(open_lists) != 1:
        raise WireError(f"{name}: expected brackets that match, got {quote(text)}")
    return lists.flatten(name, top[0] if len(top) == 1 else top)


def to_array(name: str, numbers: BareList, dtype: str) -> Array:
    """Convert parsed lists to an array. Unlike in JSON, true and false may stand for floats."""
    values = [int(value) if type(value) is bool else value for value in numbers.values]
    return lists.to_array(name, BareList(values, numbers.shape), dtype, Memory())
