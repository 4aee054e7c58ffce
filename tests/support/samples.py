"""Run a Markdown page's `python` and `sh` blocks in order: python samples.py PAGE URL

A page's Python blocks share one namespace, and its shell blocks their variables and functions.
"""

import os
import re
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

WRITTEN_URL = "127.0.0.1:8000"
RUNNABLE = ("python", "sh")
_FENCED = re.compile(r"^( *)```(\S*)[^\n]*\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    code: str
    line: int
    sequel: str  # the page from here to the next block that runs


def blocks(text):
    found = list(_FENCED.finditer(text))
    starts = [match.start() for match in found if match[2] in RUNNABLE]
    return [
        Block(
            match[2],
            textwrap.dedent(match[3]),
            text.count("\n", 0, match.start(3)) + 1,
            text[match.start() : next((s for s in starts if s > match.start()), None)],
        )
        for match in found
    ]


def run_shell(page, block, code, environment):
    """The environment afterwards."""
    with tempfile.NamedTemporaryFile() as saved:
        script = f"set -aeuo pipefail\n{code}\nenv -0 >{saved.name}"
        done = subprocess.run(["bash", "-c", script], env=environment, stdout=subprocess.PIPE)
        variables = os.fsdecode(saved.read()).split("\0")[:-1]
    printed = done.stdout.decode(errors="replace")
    print(printed, flush=True)
    if done.returncode:
        sys.exit(f"{page}:{block.line}: the block exited with {done.returncode}")
    # curl succeeds whatever the status, so a refusal must be one that the page goes on to show.
    for refusal in re.findall(r'"code": ?"(\w+)"|\{"(error)":', printed):
        if "".join(refusal) not in block.sequel:
            sys.exit(f"{page}:{block.line}: the service refused a request")
    return dict(variable.split("=", 1) for variable in variables)


def run_page(page, url):
    namespace, environment = {"__name__": "__main__"}, dict(os.environ)
    for block in blocks(page.read_text()):
        code = block.code.replace(WRITTEN_URL, url.partition("://")[2])
        if block.language == "python":
            exec(compile("\n" * (block.line - 1) + code, page, "exec"), namespace)
        elif block.language == "sh":
            environment = run_shell(page, block, code, environment)


if __name__ == "__main__":
    run_page(Path(sys.argv[1]), sys.argv[2])
