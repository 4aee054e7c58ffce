"""Start the service.

Each flag is also OPSERVE_<NAME> in the environment, such as OPSERVE_MAX_BODY_BYTES. Sizes may have
a unit, as in 512MiB. OPSERVE_API_KEYS, comma-separated, makes callers send `Authorization: Bearer`.
"""

import argparse
from typing import Literal, get_args, get_origin

from pydantic import ValidationError

from opserve.problems import CommandError
from opserve.serve import serve
from opserve.settings import ENVIRONMENT_ONLY, REPEATABLE, Settings
from opserve_kernels.errors import quote


def _flag(name: object) -> str:
    return f"--{name}".replace("_", "-")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, field in Settings.model_fields.items():
        if name in ENVIRONMENT_ONLY:
            continue
        if field.annotation is bool:
            parser.add_argument(
                _flag(name), action="store_true", default=argparse.SUPPRESS, help=field.description
            )
            continue
        kinds = (field.annotation, *get_args(field.annotation))
        choices = next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), ())
        default = getattr(field.default, "human_readable", lambda: field.default)()  # noqa: B023
        parser.add_argument(
            _flag(name),
            action="append" if name in REPEATABLE else "store",
            default=argparse.SUPPRESS,
            metavar="|".join(choices) or name.rpartition("_")[2].upper(),
            help=f"{field.description}" + (f" (default: {default})" if default else ""),
        )


def run(arguments: argparse.Namespace) -> int:
    try:
        settings = Settings(**vars(arguments))
    except ValidationError as invalid:
        error = invalid.errors()[0]
        message = error["msg"].removeprefix("Value error, ")
        if error["loc"]:
            name = str(error["loc"][0])
            source = _flag(name) if name in arguments else f"OPSERVE_{name.upper()}"
            got = "" if name in ENVIRONMENT_ONLY else f", got {quote(error['input'])}"
            message = f"{source}: {message}{got}"
        raise CommandError(message) from None
    serve(settings)
    return 0
