"""Store an ONNX file as an op of a running service, or as the next version of one.

Tensors that the model keeps in files beside it are sent with it. An option that is left out stays
as it was in the version that is replaced, or else in the base.

examples:
  opserve put minilm model.onnx
  opserve put minilm --base minilm --share
"""

import argparse
from pathlib import Path

from opserve.cli import remote
from opserve.problems import CommandError
from opserve_client._clients import DEFAULT_URL


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the op's name")
    parser.add_argument("file", type=Path, nargs="?", metavar="FILE", help="an ONNX file")
    parser.add_argument(
        "--base", metavar="OP", help="in place of FILE, share this stored op's files"
    )
    parser.add_argument(
        "--share",
        action=argparse.BooleanOptionalAction,
        help="let every key call it and read its weights; a new op is its team's alone",
    )
    parser.add_argument(
        "--batch",
        action=argparse.BooleanOptionalAction,
        help="let waiting calls run as one where no row can reach another, as a new op does",
    )
    remote.add_url_flag(parser, DEFAULT_URL)


def run(arguments: argparse.Namespace) -> int:
    if (arguments.file is None) == (arguments.base is None):
        raise CommandError("expected either FILE or --base (see `opserve put --help`)")
    options = {name: getattr(arguments, name) for name in ("base", "batch", "share")}
    with remote.connect(arguments.url) as client:
        stored = client.put(arguments.name, arguments.file, **options)
    inputs = ", ".join(given["name"] for given in stored["inputs"] if not given["optional"])
    print(f"stored {stored['name']}@{stored['version']}")
    print(f"inputs: {inputs or 'none'}\noutputs: {', '.join(stored['outputs'])}")
    return 0
