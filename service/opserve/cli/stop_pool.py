"""Shut down the workers on a Ray cluster. Ray itself keeps running.

A pool that has a --state-dir saves its workspaces there, for the next. Otherwise they are lost.
Front ends that are still up answer 503, until a newly started one makes another pool.
"""

import argparse
import importlib.util
import os

from opserve.problems import CommandError, UnsavedError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ray-address",
        default=os.environ.get("OPSERVE_RAY_ADDRESS"),
        metavar="HOST:PORT",
        help="the cluster's head (default: OPSERVE_RAY_ADDRESS)",
    )


def run(arguments: argparse.Namespace) -> int:
    if not arguments.ray_address:
        raise CommandError("stop-pool needs --ray-address, or OPSERVE_RAY_ADDRESS")
    if importlib.util.find_spec("ray") is None:
        raise CommandError("stop-pool needs Ray; install opserve's `ray` extra")
    from opserve.cluster.connection import connect, stop_actors

    connect(arguments.ray_address)
    stopped, failures = stop_actors()
    if stopped:
        print(f"stopped: {', '.join(stopped)}")
    else:
        print(f"no pool is running at {arguments.ray_address}")
    if failures:
        raise UnsavedError(f"not every workspace was saved: {'; '.join(failures)}")
    return 0
