"""Delete a stored op, with its earlier versions, from a running service.

Calls that have begun still finish. A version stays while another op or a workspace needs it.
"""

import argparse

from opserve.cli import remote
from opserve_client._clients import DEFAULT_URL


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the op's name")
    remote.add_url_flag(parser, DEFAULT_URL)


def run(arguments: argparse.Namespace) -> int:
    with remote.connect(arguments.url) as client:
        client.delete(arguments.name)
    print(f"deleted {arguments.name}")
    return 0
