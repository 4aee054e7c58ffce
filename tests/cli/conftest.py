import shlex
from typing import NamedTuple

import pytest

from opserve.cli.main import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


class Shell:
    """Runs `opserve ...` in this process."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, line):
        return Outcome(main(shlex.split(line)), *self._capsys.readouterr())

    def succeeds(self, line):
        outcome = self(line)
        assert outcome.status == 0, outcome.out + outcome.err
        return outcome.out

    def refuses(self, line):
        """The message, which is one line."""
        status, out, err = self(line)
        assert (status, out) == (2, "")
        assert err.startswith("opserve: ")
        assert err.count("\n") == 1
        return err


@pytest.fixture
def opserve(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPSERVE_URL", raising=False)
    monkeypatch.delenv("OPSERVE_API_KEY", raising=False)
    return Shell(capsys)
