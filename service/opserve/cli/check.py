"""Compare your own kernel's outputs with the op's, computed here in float64.

Exits with 0 if they agree, and 1 if not. By default the tolerances are ones that Paddle's CPU
kernels pass. For a random op, give the mask or noise that your kernel drew among its outputs; or
give `seed`, and then it must draw what opserve draws.

examples:
  opserve check gelu x=in.npy --expect out=mine.npy
  opserve check gelu_grad inputs.npz approximate=true --expect mine.npz --strict --plot error.png
  opserve check dropout x=in.npy p=0.1 --expect out=mine.npy --expect mask=my_mask.npy
"""

import argparse
import importlib.util
import math
from pathlib import Path

from opserve.cli import check_report, inline, operands, plugin_flag
from opserve.problems import CommandError
from opserve_client.wire.message import Array, BareList
from opserve_kernels.checking.compare import ShapeMismatchError, Tolerance, compare
from opserve_kernels.checking.draws import RANDOMNESS
from opserve_kernels.ops.record import Op

MISMATCH = 1


def tolerance(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    operands.add_arguments(parser)
    parser.add_argument(
        "--expect",
        action="append",
        required=True,
        metavar="NAME=FILE",
        help="an output of your kernel, or a FILE that has some by name; may be repeated",
    )
    parser.add_argument(
        "--strict", action="store_true", help="use the bounds that opserve's own kernels keep to"
    )
    for flag, kind in (("--rtol", "relative"), ("--atol", "absolute")):
        parser.add_argument(
            flag, type=tolerance, default=0, metavar="T", help=f"allow this much more {kind} error"
        )
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw error against input, as .png, .svg or .pdf"
    )


def _read_port(op: Op, words: list[str], dtype: str | None) -> dict[str, Array]:
    return {
        name: inline.to_array(name, given, "float64")
        if isinstance(given, BareList)
        else operands.with_meaning(name, given, dtype)
        for name, given in operands.read_tensors(words, op.output_name).items()
    }


def run(arguments: argparse.Namespace) -> int:
    if arguments.plot and not importlib.util.find_spec("matplotlib"):
        raise CommandError('--plot needs matplotlib: pip install ".[plot]" in opserve\'s checkout')
    op = plugin_flag.known_ops(arguments).find(arguments.op)
    _, inputs, attrs, drew_seed = call = operands.read(op, arguments)
    limits = Tolerance(arguments.strict, arguments.rtol, arguments.atol)
    try:
        with operands.naming(op):
            port = _read_port(op, arguments.expect, arguments.dtype)
            results = compare(op, inputs, attrs.as_used(), port, limits, shares_seed=not drew_seed)
    except ShapeMismatchError as mismatch:
        print(f"{op.name}: FAILED: {mismatch}")
        return MISMATCH
    for name, result in results.items():
        print(check_report.describe(name, result), end="\n\n")
    passed = all(result.passed for result in results.values())
    bounds = "the strict bounds" if limits.strict else "the default tolerances"
    print(f"{op.name}: {'passed' if passed else 'FAILED'} at {bounds}")
    if unchecked := [name for name in call.outputs if name not in results]:
        print(f"not checked: {', '.join(unchecked)}")
    if not passed and not drew_seed and op.name in RANDOMNESS and not attrs.as_used()["is_test"]:
        print("if your kernel has a generator of its own, leave out `seed`")
    if arguments.plot:
        from opserve.cli.check_plot import draw

        draw(arguments.plot, op.name, results)
    return 0 if passed else MISMATCH
