"""Label each node with the user's file and line, for errors and profiles."""

import os
import sys

_LONGEST_FILE_NAME = 200  # a label has up to 256 characters


def callers_line() -> str:
    """The file name and line of the nearest caller outside the SDK."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(f"{__package__}."):
        frame = frame.f_back
    name = os.path.basename(frame.f_code.co_filename)[-_LONGEST_FILE_NAME:]
    name = name if name.isprintable() else "".join(c if c.isprintable() else "?" for c in name)
    return f"{name}:{frame.f_lineno}"
