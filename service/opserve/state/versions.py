"""One version of a stored op: a folder that is written once, and never changed."""

import functools
import hashlib
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Final, Literal, TypeVar

import orjson
from pydantic import BaseModel, Field

from opserve.schema.nodes import parse_nodes
from opserve.state import durable, tensors
from opserve_kernels.dtypes import HostArray, Spec
from opserve_kernels.errors import OpError, quote
from opserve_kernels.graph.composite import Composite, graph_op
from opserve_kernels.graph.model import Graph
from opserve_kernels.graph.weights import with_stored_weights
from opserve_kernels.ir.formats import FULL, Precision
from opserve_kernels.models import TextModel, read_model, weight_files
from opserve_kernels.models.adapter import ADAPTER_WEIGHTS, Adapter, read_adapter
from opserve_kernels.models.decoding import Decoding
from opserve_kernels.ops.recipe import Recipe
from opserve_kernels.ops.record import Op
from opserve_kernels.ops.registry import Registry

T = TypeVar("T")

MANIFEST = "manifest.json"
WEIGHTS: Final = "weights.safetensors"
GRAPH: Final = "graph.json"
ONNX: Final = "model.onnx"
FILES: Final = "files"  # a text model's Hugging Face folder, which has its weights too

TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "chat_template.jinja", "chat_template.json"),
)

Id = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
Definition = Literal["graph.json", "model.onnx", "files"]


class Manifest(BaseModel):
    name: str
    definition: Definition
    # The stored ops that its nodes name, and the version of each. If it uses several versions of
    # one op, their names end in `@` and a fingerprint.
    uses: dict[str, Id]
    crc32: dict[str, int]  # of each of the other files
    precision: Precision = FULL
    original: Id | None = None  # the version in another precision whose files it links to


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
    checksum: str  # the same for the same definition and weights, wherever they are stored
    formulas: str  # a digest of the plug-ins that it uses, at any depth; empty if there are none
    uses: Mapping[str, "Version"]  # as in its manifest
    text: TextModel | None = None
    precision: Precision = FULL
    adapter: Adapter | None = None
    created: int = 0  # when a text model's files were stored, in seconds since 1970

    @property
    def base(self) -> "Version":
        """The text model that an adapter changes. Any other version is its own."""
        return next(iter(self.uses.values())) if self.adapter else self

    @functools.cached_property
    def tokenizing(self) -> "Version":
        """The version whose tokenizer it has, which is its base unless it brought its own."""
        has_own = any((self.folder / FILES / name).exists() for name in TOKENIZER_FILES)
        return self if has_own else self.base

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def fingerprint(self) -> str:
        return (
            _digest(f"{self.checksum}{self.formulas}".encode()) if self.formulas else self.checksum
        )

    @functools.cached_property
    def inner(self) -> list[tuple[str, "Version"]]:
        """The stored ops inside it, at any depth, each with its name."""
        direct = [(key.partition("@")[0], used) for key, used in self.uses.items()]
        return list(dict.fromkeys([*direct, *(pair for _, used in direct for pair in used.inner)]))

    @functools.cached_property
    def decoding(self) -> Decoding:
        """Only for a language model."""
        assert self.text is not None
        return Decoding(self.text, str(self.folder), self.precision)

    def op_named(self, name: str) -> Op:
        return self.op if name == self.op.name else replace(self.op, name=name)


def registry_with(ops: Registry, versions: Mapping[str, Version]) -> Registry:
    return ops.with_models(version.op_named(name) for name, version in versions.items())


class DamagedVersionError(Exception):
    """A version's files cannot be read, or do not make a valid op."""


def write_version(
    folder: Path,
    name: str,
    kind: Definition,
    definition: bytes,
    weights: Mapping[str, HostArray],
    uses: Mapping[str, Version] = {},
    *,
    sync: bool,
) -> None:
    crc32 = {
        kind: durable.write(folder / kind, [definition], sync=sync),
        WEIGHTS: durable.write(folder / WEIGHTS, tensors.encode(weights), sync=sync),
    }
    write_manifest(folder, name, kind, crc32, uses, sync=sync)


def write_manifest(
    folder: Path,
    name: str,
    kind: Definition,
    crc32: dict[str, int],
    uses: Mapping[str, Version] = {},
    *,
    sync: bool,
) -> None:
    """It is written last, so a folder without one is unfinished."""
    ids = {key: version.id for key, version in uses.items()}
    manifest = Manifest(name=name, definition=kind, uses=ids, crc32=crc32)
    durable.write(folder / MANIFEST, [manifest.model_dump_json(indent=2).encode()], sync=sync)
    if sync:
        durable.sync_folder(folder)
        durable.sync_folder(folder.parent)


def _from_each_file(files: Path, read: Callable[[Path], Mapping[str, T]]) -> dict[str, T]:
    found: dict[str, T] = {}
    for file, prefix in weight_files(files).items():
        for name, value in read(files / file).items():
            if found.setdefault(prefix + name, value) is not value:
                raise ValueError(f"{file}: another file has the tensor {quote(name)} too")
    return found


def read_text_model(name: str, files: Path) -> TextModel:
    return read_model(name, files, _from_each_file(files, tensors.read_specs))


def map_text_weights(files: Path) -> dict[str, HostArray]:
    return _from_each_file(files, tensors.map_flat)


def read_adapter_of(base: Version, name: str, files: Path) -> Adapter:
    assert base.text is not None
    return read_adapter(
        name, files, tensors.read_specs(files / ADAPTER_WEIGHTS), base.text, base.op
    )


def map_weights(folder: Path) -> dict[str, HostArray]:
    """A version's weights, as flat views of its files."""
    if (adapter := folder / FILES / ADAPTER_WEIGHTS).exists():
        return tensors.map_flat(adapter)
    if (folder / FILES).is_dir():
        return map_text_weights(folder / FILES)
    return tensors.map_flat(folder / WEIGHTS)


def op_of_graph(name: str, ops: Registry, file: GraphFile, weights: Mapping[str, Spec]) -> Op:
    nodes, attrs = parse_nodes(ops, file.nodes)
    graph = Graph(nodes, tuple(dict.fromkeys(file.outputs.values())), file.backward)
    return graph_op(name, ops, Composite(graph, attrs, file.arguments, weights, file.outputs))


def load_version(
    folder: Path,
    ops: Registry,
    loaded: MutableMapping[str, Version],
    plugins: Mapping[str, Recipe] = {},
    *,
    verify: bool = False,
) -> Version:
    """`ops` are the built-in ones. `loaded` gains this version and those inside it. Only its
    fingerprint needs `plugins`. With `verify`, every byte is compared with its checksum."""
    if folder.name not in loaded:
        try:
            manifest = read_manifest(folder)
            version = _load(folder, manifest, ops, loaded, plugins, verify)
            loaded[folder.name] = _in_its_precision(version, manifest)
        except (OSError, ValueError, KeyError, RecursionError) as error:
            cause = str(error) if isinstance(error, OpError) else " ".join(str(error).split())[:300]
            raise DamagedVersionError(f"{folder}: {cause}") from None
    return loaded[folder.name]


def read_manifest(folder: Path) -> Manifest:
    return Manifest.model_validate_json((folder / MANIFEST).read_bytes())


def _in_its_precision(version: Version, manifest: Manifest) -> Version:
    if manifest.original:
        version = replace(
            version, needs={version.id: 0, manifest.original: version.needs[version.id]}
        )
    if manifest.precision == FULL:
        return version
    checksum = _digest(f"{version.checksum} {manifest.precision}".encode())
    return replace(version, precision=manifest.precision, checksum=checksum)


def _load(
    folder: Path,
    manifest: Manifest,
    ops: Registry,
    loaded: MutableMapping[str, Version],
    plugins: Mapping[str, Recipe],
    verify: bool,
) -> Version:
    is_text = manifest.definition == FILES
    for file in manifest.crc32 if is_text else (manifest.definition, WEIGHTS):
        if verify and durable.checksum_of(folder / file) != manifest.crc32.get(file):
            raise ValueError(f"{file} does not match its checksum")
    uses = {
        key: load_version(folder.with_name(used), ops, loaded, plugins, verify=verify)
        for key, used in manifest.uses.items()
    }
    if is_text:
        return _text_version(folder, manifest, uses)
    inner = uses.values()
    formulas: list[object] = [version.formulas for version in inner if version.formulas]
    definition = (folder / manifest.definition).read_bytes()
    if manifest.definition == ONNX:
        from opserve_kernels.onnx import model_op  # a service with no ONNX op need not load it

        op, meaning = model_op(manifest.name, definition), definition
    else:
        graph = GraphFile.model_validate(orjson.loads(definition))
        known = registry_with(ops, uses)
        op = op_of_graph(manifest.name, known, graph, tensors.read_specs(folder / WEIGHTS))
        # A label only says which line of a program made the node.
        nodes = [{**node, "label": None} for node in graph.nodes]
        meaning = orjson.dumps([graph.arguments, nodes, graph.outputs, graph.backward])
        for name in dict.fromkeys(node["op"] for node in graph.nodes):
            stem = name.removesuffix("_grad")
            if stem in plugins and uses.keys().isdisjoint((name, stem)):
                recipe = plugins[stem]
                formulas.append([recipe.inputs, recipe.attrs, *map(tuple, recipe.terms)])
    needs = {folder.name: len(definition) + (folder / WEIGHTS).stat().st_size}
    for version in inner:
        needs.update(version.needs)
    depth = 1 + max((version.depth for version in inner), default=0)
    others = orjson.dumps([manifest.crc32.get(WEIGHTS), [each.checksum for each in inner]])
    digests = _digest(meaning + others), _digest(orjson.dumps(formulas)) if formulas else ""
    op = with_stored_weights(op, str(folder), manifest.precision)
    return Version(folder, op, needs, depth, *digests, uses)


def _text_version(folder: Path, manifest: Manifest, uses: Mapping[str, Version]) -> Version:
    """It is an adapter if it uses another."""
    needs = {folder.name: sum((folder / file).stat().st_size for file in manifest.crc32)}
    checksums, adapter = orjson.dumps(manifest.crc32), None
    for base in uses.values():
        adapter = read_adapter_of(base, manifest.name, folder / FILES)
        needs, checksums = needs | dict(base.needs), checksums + base.checksum.encode()
    model = adapter.model if adapter else read_text_model(manifest.name, folder / FILES)
    op = with_stored_weights(model.op, str(folder), manifest.precision)
    digest, created = _digest(checksums), int((folder / FILES).stat().st_mtime)
    version = Version(folder, op, needs, 1 + len(uses), digest, "", uses, model, created=created)
    return replace(version, adapter=adapter, precision=base.precision) if adapter else version


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
