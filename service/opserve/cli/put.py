"""Store an ONNX file as an op of a running service, replacing any stored op of that name.

Tensors that the model keeps in files beside it are sent with it.

example:
  opserve put minilm model.onnx
"""

import argparse
from pathlib import Path

from opserve.cli import remote
from opserve_client._clients import DEFAULT_URL


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the op's name")
    parser.add_argument("file", type=Path, metavar="FILE", help="an ONNX file")
    parser.add_argument(
        "--batch",
        action="store_true",
        help="the rows of the first axis are independent, so waiting calls may run as one",
    )
    remote.add_url_flag(parser, DEFAULT_URL)


def run(arguments: argparse.Namespace) -> int:
    with remote.connect(arguments.url) as client:
        stored = client.put(arguments.name, arguments.file, batch=arguments.batch)
    inputs = ", ".join(given["name"] for given in stored["inputs"] if not given["optional"])
    print(f"stored {stored['name']}@{stored['version']}")
    print(f"inputs: {inputs or 'none'}\noutputs: {', '.join(stored['outputs'])}")
    return 0
