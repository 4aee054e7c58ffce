"""Give a departed team's stored ops and workspaces to another team. It needs an admin's key.

With no arguments, it lists every owner and what each has. OLD is one of those, a team's former
name, or a single op:NAME or workspace:ID.
"""

import argparse

from opserve.cli import remote
from opserve.cli.status import table
from opserve.problems import CommandError
from opserve_client._clients import DEFAULT_URL
from opserve_client._protocol import Ask, read_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", nargs="?", metavar="OLD", help="whose they are")
    parser.add_argument("new", nargs="?", metavar="NEW", help="a team that has a key")
    remote.add_url_flag(parser, DEFAULT_URL)


def run(arguments: argparse.Namespace) -> int:
    old, new = arguments.old, arguments.new
    if old is not None and new is None:
        raise CommandError("reassign needs both OLD and NEW, or neither to list the owners")
    giving = Ask("POST", "/owners/reassign", {"old": old, "new": new}, can_repeat=False)
    with remote.connect(arguments.url) as client:
        flow = client._session.send(Ask("GET", "/owners") if old is None else giving)
        reply = read_json(client._transport.run(flow))
    rows = [
        [owner["name"], "yes" if owner["has_key"] else "no", f"{kind}:{name}"]
        for owner in (reply["owners"] if old is None else [{"name": new, "has_key": True, **reply}])
        for kind in ("op", "workspace")
        for name in owner[f"{kind}s"]
    ]
    print(table(("owner", "has a key", "owns" if old is None else "now owns"), rows))
    return 0
