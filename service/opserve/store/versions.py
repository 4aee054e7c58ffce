"""One version of a stored op: a folder that is written once, and never changed."""

import hashlib
from collections.abc import Iterable, Mapping, MutableMapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Final, Literal

import orjson
from pydantic import BaseModel, Field

from opserve.calls.nodes import parse_nodes
from opserve.store import durable, tensors
from opserve_kernels.dtypes import HostArray, Spec
from opserve_kernels.errors import OpError
from opserve_kernels.graph.composite import Composite, graph_op
from opserve_kernels.graph.model import Graph
from opserve_kernels.graph.weights import with_stored_weights
from opserve_kernels.ops.record import Op
from opserve_kernels.ops.registry import Registry

MANIFEST = "manifest.json"
WEIGHTS: Final = "weights.safetensors"
GRAPH: Final = "graph.json"
ONNX: Final = "model.onnx"

Id = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
Definition = Literal["graph.json", "model.onnx"]


class Manifest(BaseModel):
    name: str
    definition: Definition
    uses: dict[str, Id]  # the stored ops that its nodes name, and the version of each
    crc32: dict[str, int]  # of each of the other files


class GraphFile(BaseModel):
    arguments: list[str]
    nodes: list[Any]
    outputs: dict[str, str]
    backward: str | None = None


@dataclass(frozen=True, eq=False)
class Version:
    folder: Path
    op: Op
    needs: Mapping[str, int]  # the bytes of it and of each version inside it, by their ids
    depth: int  # 1 if it has no stored op inside it
    fingerprint: str  # the same for the same definition and weights, wherever they are stored

    @property
    def id(self) -> str:
        return self.folder.name


class DamagedError(Exception):
    """A version's files cannot be read, or do not make a valid op."""


def write_version(
    folder: Path,
    name: str,
    kind: Definition,
    definition: bytes,
    weights: Mapping[str, HostArray],
    uses: Iterable[Version] = (),
    *,
    sync: bool,
) -> None:
    """Write a version's files. The manifest comes last, so a folder without one is unfinished."""
    manifest = Manifest(
        name=name,
        definition=kind,
        uses={version.op.name: version.id for version in uses},
        crc32={
            kind: durable.write(folder / kind, [definition], sync=sync),
            WEIGHTS: durable.write(folder / WEIGHTS, tensors.encode(weights), sync=sync),
        },
    )
    durable.write(folder / MANIFEST, [manifest.model_dump_json(indent=2).encode()], sync=sync)
    if sync:
        durable.sync_folder(folder)
        durable.sync_folder(folder.parent)


def op_of_graph(name: str, ops: Registry, file: GraphFile, weights: Mapping[str, Spec]) -> Op:
    nodes, attrs = parse_nodes(ops, file.nodes)
    graph = Graph(nodes, tuple(dict.fromkeys(file.outputs.values())), file.backward)
    return graph_op(name, ops, Composite(graph, attrs, file.arguments, weights, file.outputs))


def load_version(
    folder: Path, ops: Registry, loaded: MutableMapping[str, Version], *, verify: bool = False
) -> Version:
    """`ops` are the built-in ones. `loaded` gains this version and those inside it. With `verify`,
    every byte is read and compared with its checksum."""
    if folder.name not in loaded:
        try:
            loaded[folder.name] = _load(folder, ops, loaded, verify)
        except (OSError, ValueError, KeyError, RecursionError) as error:
            cause = str(error) if isinstance(error, OpError) else " ".join(str(error).split())[:300]
            raise DamagedError(f"{folder}: {cause}") from None
    return loaded[folder.name]


def _load(
    folder: Path, ops: Registry, loaded: MutableMapping[str, Version], verify: bool
) -> Version:
    manifest = Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    for file in (manifest.definition, WEIGHTS):
        if verify and durable.checksum_of(folder / file) != manifest.crc32.get(file):
            raise ValueError(f"{file} does not match its checksum")
    inner = [
        load_version(folder.with_name(used), ops, loaded, verify=verify)
        for used in manifest.uses.values()
    ]
    definition = (folder / manifest.definition).read_bytes()
    if manifest.definition == ONNX:
        from opserve_kernels.onnx import model_op  # a service with no ONNX op need not load it

        op, meaning = model_op(manifest.name, definition), definition
    else:
        graph = GraphFile.model_validate(orjson.loads(definition))
        known = ops.with_models(version.op for version in inner)
        op = op_of_graph(manifest.name, known, graph, tensors.read_specs(folder / WEIGHTS))
        # A label only says which line of a program made the node.
        nodes = [{**node, "label": None} for node in graph.nodes]
        meaning = orjson.dumps([graph.arguments, nodes, graph.outputs, graph.backward])
    needs = {folder.name: len(definition) + (folder / WEIGHTS).stat().st_size}
    for version in inner:
        needs.update(version.needs)
    depth = 1 + max((version.depth for version in inner), default=0)
    others = orjson.dumps([manifest.crc32.get(WEIGHTS), [each.fingerprint for each in inner]])
    fingerprint = hashlib.blake2b(meaning + others, digest_size=8).hexdigest()
    return Version(folder, with_stored_weights(op, str(folder)), needs, depth, fingerprint)
