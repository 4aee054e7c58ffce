"""List the ops by family, or describe one: its formula, inputs, attributes, outputs and an example.

With --url or OPSERVE_URL, that service's stored ops are included.
"""

import argparse
import json
import shlex
import sys
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from opserve.catalog import AttrInfo, OpInfo, StoredOpInfo, describe
from opserve.cli import models, plugin_flag, remote
from opserve.families import by_family
from opserve_client import Client, OpserveError
from opserve_client._stored_flows import describe_all
from opserve_kernels.ops.registry import Registry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="the op or ONNX file to describe")
    remote.add_url_flag(parser, "none")
    plugin_flag.add_to(parser)


def _table(rows: Sequence[tuple[str, str]]) -> str:
    indent, width = "  ", max(len(name) for name, _ in rows) + 2
    return "\n".join(
        textwrap.fill(
            text,
            100,
            initial_indent=indent + name.ljust(width),
            subsequent_indent=indent + " " * width,
        )
        for name, text in rows
    )


def _typed(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _attr_row(attr: AttrInfo) -> tuple[str, str]:
    name = attr.name if attr.default is None else f"{attr.name}={_typed(attr.default)}"
    choices = attr.json_schema.get("enum")
    notes = [f"One of {', '.join(choices)}."] if choices else []
    return name, " ".join([attr.description, *notes, *["Required."] * attr.required])


def _versions(info: StoredOpInfo) -> str:
    facts = {
        "version": info.version,
        "fingerprint": info.fingerprint,
        "kept versions": ", ".join(map(str, info.versions)),
        "uses": ", ".join(info.uses),
        "shared": "yes" if info.share else "no",
        "precision": "" if info.precision == "float32" else info.precision,
    }
    return "\n".join(f"{name}: {value}" for name, value in facts.items() if value)


def _page(info: OpInfo) -> str:
    weights = info.weights if isinstance(info, StoredOpInfo) else {}
    inputs = [(i.name, ", ".join(i.dtypes) + "; optional" * i.optional) for i in info.inputs]
    inputs = [
        (n, f"a weight: {w.dtype} {w.shape}" if (w := weights.get(n)) else text)
        for n, text in inputs
    ]
    if isinstance(info, StoredOpInfo) and info.text:
        inputs.insert(0, ("text", "strings, in place of the other inputs"))
    inputs += [("x2, ...", "as x1")] * info.variadic
    given = {**info.example["inputs"], **info.example["attrs"]}
    # A tensor that is too long to type is shown as a file.
    given = {n: f"{n}.npy" if isinstance(value, dict) else value for n, value in given.items()}
    words = (f"{name}={shlex.quote(_typed(value))}" for name, value in given.items())
    parts = [
        f"{info.name}: {info.summary}",
        textwrap.fill(info.formula, 100),
        isinstance(info, StoredOpInfo) and _versions(info),
        inputs and f"inputs:\n{_table(inputs)}",
        info.attrs and f"attributes:\n{_table([_attr_row(attr) for attr in info.attrs])}",
        f"outputs: {', '.join(info.outputs)}",
        info.gradient and f"gradient: {info.gradient}",
        given and f"example:\n  opserve run {info.name} {' '.join(words)}",
    ]
    return "\n\n".join(part for part in parts if part and isinstance(part, str))


def _listing(summaries: Mapping[str, str], stored: Sequence[str]) -> str:
    """One line for each op, which starts with its name, so that a script can read the list."""
    families = by_family(summaries, stored)
    name_width, family_width = (max(map(len, column)) for column in (summaries, families))
    return "\n".join(
        f"{name:{name_width}}  {family:{family_width}}  {summaries[name]}"
        for family, names in families.items()
        for name in names
    )


def _served_ops(url: str, *, is_required: bool) -> list[dict[str, Any]]:
    """The service's ops. If OPSERVE_URL's service is down, the other ops are still listed."""
    try:
        with Client(url, timeout=10, retries=0) as client:
            return client._transport.run(describe_all(client._session))
    except OpserveError as error:
        if is_required:
            raise
        print(f"opserve: stored ops are not listed: {error.detail}", file=sys.stderr)
        return []


def _describe(name: str, ops: Registry, url: str | None) -> OpInfo:
    if models.is_file(name, url):
        return describe(models.from_file(name)[0], ops)
    if url and name not in ops:
        with remote.connect(url) as client:
            found = client.describe(name)
        return (StoredOpInfo if "version" in found else OpInfo).model_validate(found)
    return describe(models.find(name, ops), ops)


def run(arguments: argparse.Namespace) -> int:
    ops, url = plugin_flag.known_ops(arguments), remote.url_in(arguments)
    if arguments.name is None:
        summaries = {name: describe(op, ops).summary for name, op in ops.items()}
        served = _served_ops(url, is_required=bool(arguments.url)) if url else []
        summaries |= {info["name"]: info["summary"] for info in served}
        print(_listing(summaries, stored=[info["name"] for info in served if "version" in info]))
    else:
        print(_page(_describe(arguments.name, ops, url)))
    return 0
