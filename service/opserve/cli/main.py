"""Parse the command line, and turn every expected failure into one line."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from opserve.problems import CommandError, ProblemError, StartError, UnsavedError
from opserve.version import VERSION

# Each is a module of this package with add_arguments(parser) and run(arguments).
COMMANDS = {
    "serve": "start the service",
    "run": "run an op or a model on files, lists or text",
    "put": "store a Hugging Face model or an ONNX file in a running service",
    "chat": "talk with a language model of a running service",
    "get": "write a stored model's files, for other programs to load",
    "tune": "train a stored text model on a data file, and store the result",
    "rollback": "take a stored op back to an earlier version",
    "delete": "delete a stored op from a running service",
    "status": "show a running service's workers, stored ops, workspaces and teams",
    "reassign": "give a departed team's stored ops and workspaces to another",
    "check": "compare your own kernel's outputs with an op's",
    "ops": "list the ops, or describe one",
    "source": "print a kernel's whole source",
    "doctor": "check the devices, and every op on each back end",
    "stop-pool": "shut down the workers on a Ray cluster",
}
FAILED = 2  # 1 is for a check that found a mismatch, or a stop that could not save everything


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CommandError(f"{message} (see `{self.prog} --help`)")


def _top_parser() -> _Parser:
    listing = "\n".join(f"  {name:<11}{summary}" for name, summary in COMMANDS.items())
    parser = _Parser(
        prog="opserve",
        usage="opserve COMMAND ...",
        description="An op server whose ops run from gelu to a language model.",
        epilog=f"commands:\n{listing}\n\nEach has its own --help.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"opserve {VERSION}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    return parser


def _rejoined(words: Sequence[str]) -> list[str]:
    """Rejoin an unquoted list that the shell has split, such as x=[1, -2]."""
    joined: list[str] = []
    for word in words:
        if joined and "=" not in word and joined[-1].count("[") > joined[-1].count("]"):
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined


def _run(words: Sequence[str]) -> int:
    command = _top_parser().parse_args(words[:1] or ["--help"]).command
    module = importlib.import_module(f"opserve.cli.{command.replace('-', '_')}")
    parser = _Parser(
        prog=f"opserve {command}",
        description=module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # or a later flag would break a script that abbreviates an earlier one
    )
    module.add_arguments(parser)
    status: int = module.run(parser.parse_intermixed_args(_rejoined(words[1:])))
    sys.stdout.flush()
    return status


def _describe(error: Exception) -> str | None:
    from opserve_client import OpserveError
    from opserve_client.wire.message import WireError
    from opserve_kernels import BackendError, OpError

    if isinstance(error, OpserveError):
        return error.detail + "; put your key in OPSERVE_API_KEY" * (error.status == 401)
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename else str(error)
    if isinstance(error, MemoryError):
        return "there is too little memory for this"
    expected = (CommandError, StartError, ProblemError, WireError, BackendError, OpError)
    return str(error) if isinstance(error, expected) else None


def main(words: Sequence[str] | None = None) -> int:
    try:
        return _run(sys.argv[1:] if words is None else words)
    except KeyboardInterrupt:
        return 130
    except UnsavedError as error:
        print(f"opserve: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as from `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if (message := _describe(error)) is None:
            raise
        print(f"opserve: {' '.join(message.splitlines())}", file=sys.stderr)
        return FAILED
