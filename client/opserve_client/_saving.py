"""Move a workspace's tensors to and from a checkpoint, in requests that the service accepts."""

import contextlib
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from opserve_client import _checkpoints
from opserve_client import _errors as errors
from opserve_client._arrays import as_tensor, as_tensors
from opserve_client._protocol import Flow
from opserve_client._workspace_flows import WorkspaceFlows, is_storable, warn_of_widening
from opserve_client.wire.message import DTYPES, Array, label

# Each request moves at most this much, unless one tensor is larger.
BATCH_BYTES = 256 << 20
BATCH_TENSORS = 32  # a fetch lists their names in its URL
_TOO_LARGE = 413


def save(
    workspace: WorkspaceFlows,
    path: str | os.PathLike[str],
    metadata: Mapping[str, str] | None,
    names: Iterable[str] | None,
) -> Flow[None]:
    description = yield from workspace.describe()
    sizes = {
        name: DTYPES[spec["dtype"]].itemsize * math.prod(spec["shape"])
        for name, spec in description["tensors"].items()
    }
    if names is not None:
        names = [names] if isinstance(names, str) else list(names)
        if missing := [name for name in names if name not in sizes]:
            raise errors.MissingTensorError(f"no tensor is named {missing[0]!r}", "not_found", 404)
        sizes = {name: sizes[name] for name in names}
    with blaming(path):
        _checkpoints.check_can_save(Path(path), sizes, metadata or {})
    tensors = yield from _snapshot(workspace, sizes, description["version"], names)
    with blaming(path):
        _checkpoints.save(Path(path), tensors, metadata or {})


def _snapshot(
    workspace: WorkspaceFlows, sizes: Mapping[str, int], version: int, chosen: list[str] | None
) -> Flow[dict[str, Array]]:
    """Read the chosen tensors, or all with None, from a single version of the workspace."""
    tensors: dict[str, Array] = {}

    def fetch(names: list[str]) -> Flow[None]:
        is_all = chosen is None and len(names) == len(sizes)  # one request is a snapshot by itself
        flow = workspace.fetch(None) if is_all else workspace.fetch(names, version)
        tensors.update((yield from flow))

    try:
        yield from _in_batches(sizes, fetch)
    except errors.VersionConflictError as conflict:
        try:
            return (yield from workspace.fetch(chosen))
        except errors.OpserveError as error:
            if error.status != _TOO_LARGE:
                raise
            conflict.detail = (
                "nothing was saved: the workspace changed while it was being read, and is too "
                f"large to read in one request ({error.detail}); pause its writers and save again"
            )
            raise conflict from None
    return tensors


def load(
    workspace: WorkspaceFlows,
    path: str | os.PathLike[str],
    meanwhile: Mapping[str, Array] | None = None,
) -> Flow[dict[str, str]]:
    """`meanwhile` has values for some of the file's tensors, which mark a load as unfinished. Each
    request but the last stores those, and the last stores the file's own."""
    with blaming(path):  # refuse any tensor before one is stored
        checkpoint = _checkpoints.Checkpoint(Path(path))
        dtypes = {name: checkpoint.dtype(name) for name in checkpoint.names}
        for name, dtype in dtypes.items():
            if not is_storable(name):
                raise ValueError(f"a workspace cannot hold a tensor named {name!r}")
            if dtype == np.uint64:  # the only dtype whose values may not fit
                as_tensor(name, checkpoint.read(name))
    warn_of_widening(dtypes)

    marks, left = meanwhile or {}, set(dtypes)

    def store(names: list[str]) -> Flow[None]:
        tensors = {name: checkpoint.read(name) for name in (*names, *marks)}
        is_last = len(names) == len(left)
        yield from workspace.store(as_tensors(tensors if is_last else {**tensors, **marks}))
        left.difference_update(names)

    sizes = {name: checkpoint.nbytes(name) for name in dtypes}
    if sizes:  # the largest goes first, so that if any is too large for a request, none is stored
        sizes = {max(sizes, key=sizes.__getitem__): 0} | sizes
    try:
        yield from _in_batches(sizes, store)
    except errors.OpserveError as error:
        if stored := len(sizes) - len(left):
            error.add_note(
                f"{stored} of the file's {len(sizes)} tensors were stored; load it again."
            )
        raise
    return checkpoint.metadata


@contextlib.contextmanager
def blaming(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise errors.invalid(f"{os.fspath(path)}: {error}") from None


def _in_batches(sizes: Mapping[str, int], move: Callable[[list[str]], Flow[None]]) -> Flow[None]:
    """Transfer in batches, halving any that the service finds too large."""
    batches = deque([list(sizes)] if sum(sizes.values()) <= BATCH_BYTES else _batches(sizes))
    while batches:
        names = batches.popleft()
        try:
            yield from move(names)
        except errors.OpserveError as error:
            if error.status != _TOO_LARGE or not names:
                raise
            if len(names) == 1:
                error.detail = f"{label(names[0])}: {error.detail}"
                raise
            half = min(len(names) // 2, BATCH_TENSORS)
            parts = [names[start : start + half] for start in range(0, len(names), half)]
            batches.extendleft(reversed(parts))


def _batches(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    batch: list[str] = []
    for name, size in sizes.items():
        if batch and (
            len(batch) == BATCH_TENSORS or size + sum(map(sizes.__getitem__, batch)) > BATCH_BYTES
        ):
            yield batch
            batch = []
        batch.append(name)
    yield batch
