"""Print the whole source of an op's elementwise kernels, ready for nvcc or LLVM.

    opserve source gelu approximate=true --dtype float16 --backend cuda > gelu.cu

Float attributes and seeds reach a kernel as arguments, so they do not change its code. A comment at
the top says what each argument is, with its value for the attributes given.
"""

import argparse

from opserve.cli import plugin_flag
from opserve.problems import CommandError
from opserve_kernels.dtypes import FLOATS, SHORT_NAMES
from opserve_kernels.errors import quote
from opserve_kernels.source import (
    OTHER_TASKS,
    example_program,
    kernels_of,
    parse_example_attrs,
    source_of,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", metavar="OP", help="see `opserve ops`")
    parser.add_argument("attrs", nargs="*", default=[], metavar="NAME=VALUE", help="attributes")
    parser.add_argument(
        "--dtype",
        type=lambda name: SHORT_NAMES.get(name.lower(), name.lower()),
        choices=FLOATS,
        default="float32",
        help="of the float tensors (default: float32)",
    )
    parser.add_argument(
        "--backend", choices=("cuda", "llvm"), default="cuda", help="(default: cuda)"
    )
    plugin_flag.add_to(parser)


def _attribute(word: str) -> tuple[str, str]:
    name, equals, value = word.partition("=")
    if not equals:
        raise CommandError(f"expected an attribute as NAME=VALUE, got {quote(word)}")
    return name, value


def run(arguments: argparse.Namespace) -> int:
    op = plugin_flag.known_ops(arguments).find(arguments.op)
    attrs = parse_example_attrs(op, arguments.dtype, map(_attribute, arguments.attrs))
    program = example_program(op, arguments.dtype, attrs)
    if not kernels_of(program):
        tasks = program.plan(tiled=False).tasks
        what = next((OTHER_TASKS.get(type(task)) for task in tasks), None) or "only a copy"
        raise CommandError(
            f"{op.name} has no elementwise kernel in {arguments.dtype}: it is {what}"
        )
    print(source_of(program, attrs, arguments.backend), end="")
    return 0
