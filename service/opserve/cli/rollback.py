"""Take a stored op back to its previous version, or to one that you name.

This stores that version again under a new number, so a second rollback undoes the first.

examples:
  opserve rollback minilm
  opserve rollback minilm@2
"""

import argparse

from opserve.cli import remote
from opserve_client._clients import DEFAULT_URL


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", metavar="NAME[@VERSION]", help="the op, and the version to return to"
    )
    remote.add_url_flag(parser, DEFAULT_URL)


def run(arguments: argparse.Namespace) -> int:
    with remote.connect(arguments.url) as client:
        stored = client.rollback(arguments.name)
    print(
        f"stored {stored['name']}@{stored['version']}, with the fingerprint {stored['fingerprint']}"
    )
    return 0
