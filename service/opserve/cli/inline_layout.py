"""Find the rows and cells in pasted numbers, where line breaks and tabs carry meaning."""

import re

from opserve_client.wire.message import WireError, quote

_ITEM = r"[^\s,\[\]]"
_ONLY_SPACE_BETWEEN = re.compile(rf"{_ITEM}\s+{_ITEM}")
_COMMA_BETWEEN = re.compile(rf"{_ITEM}\s*,\s*{_ITEM}")
_EMPTY_PLACE = re.compile(rf"(^|[\[,])\s*,|{_ITEM} *\t *\t *{_ITEM}")
_THOUSANDS = re.compile(r"\d,0\d\d(?!\d)")
# NumPy indents the rest of a row that it has wrapped, so this is a new row.
_ROW_BREAK = re.compile(rf"{_ITEM}[ \t]+{_ITEM}+[ \t]*\r?\n{_ITEM}")


def bracketed(name: str, text: str) -> str:
    """`text` with its rows in brackets. Refuses a layout that could be read in two ways."""
    lines = [line.strip() for line in text.strip().splitlines()]
    is_wrapped = all(line.endswith(",") for line in lines[:-1]) and not text.rstrip().endswith(",")
    if "[" not in text and len(lines) > 1 and not is_wrapped:
        is_column = all(len(line.replace(",", " ").split()) <= 1 for line in lines)
        if is_column and not all(lines):  # in a single column, a blank line is a missing value
            raise WireError(f"{name}: expected a number on every line, got an empty one")
        filled = [line for line in lines if is_column or line.strip(",")]
        rows = [line.removesuffix(",") if is_column else f"[{line}]" for line in filled]
        text = f"[{', '.join(rows)}]"
    if not lines or _EMPTY_PLACE.search(text):
        raise WireError(f"{name}: expected a number in each place, got {quote(text)}")
    is_mixed = _COMMA_BETWEEN.search(text) and _ONLY_SPACE_BETWEEN.search(text)
    if is_mixed or _THOUSANDS.search(text):
        raise WireError(
            f"{name}: expected either commas or spaces between numbers, and no comma inside one, "
            f"got {quote(text)}; write 1,000.5 as 1000.5 and 1,5 as 1.5, and bracket each row"
        )
    if _ROW_BREAK.search(text):
        raise WireError(f"{name}: expected each row in brackets of its own, got {quote(text)}")
    return text
