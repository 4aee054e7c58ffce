"""Read and write safetensors checkpoints, whether one file or shards with an index."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import safetensors
import safetensors.numpy

from opserve_client._files import refuse_lfs_pointer, replacing
from opserve_client.wire.message import DTYPES, Array, label

INDEX_ENDING = "index.json"
_METADATA_KEY = "__metadata__"
_STORED: dict[str, np.dtype[Any]] = {
    "BOOL": DTYPES["bool"],
    "BF16": DTYPES["bfloat16"],
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **{f"{k.upper()}{8 * size}": np.dtype(f"{k}{size}") for k in "iu" for size in (1, 2, 4, 8)},
}


class Checkpoint:
    """An open checkpoint. Tensors are read on demand, and bad contents raise ValueError."""

    def __init__(self, path: Path) -> None:
        self.metadata: dict[str, str] = {}
        self._files: dict[str, Any] = {}  # for each tensor, the open file that holds it
        if path.name.endswith(INDEX_ENDING):
            self._open_shards(path)
        else:
            self._open(path)
        self.names = list(self._files)

    def _open(self, path: Path) -> Any:
        refuse_lfs_pointer(path)
        try:
            file: Any = safetensors.safe_open(path, "numpy")
        except safetensors.SafetensorError as error:
            raise ValueError(f"expected a safetensors file: {error}") from None
        self.metadata |= file.metadata() or {}
        self._files |= dict.fromkeys(file.keys(), file)
        return file

    def _open_shards(self, index: Path) -> None:
        homes = _weight_map(index)
        shards = {}
        for shard in dict.fromkeys(homes.values()):
            try:
                file = self._open(index.with_name(shard))
            except ValueError as error:
                raise ValueError(f"its shard {shard}: {error}") from None
            shards[shard] = file, set(file.keys())
        for name, shard in homes.items():  # if two shards share a name, the index decides
            self._files[name], held = shards[shard]
            if name not in held:
                raise ValueError(f"{label(name)}: expected it in {shard}, as the index says")

    def dtype(self, name: str) -> np.dtype[Any]:
        stored = self._files[name].get_slice(name).get_dtype()
        if stored not in _STORED:
            raise ValueError(
                f"{label(name)}: expected a dtype of {', '.join(_STORED)}, got {stored}; "
                "convert it with the library that wrote it"
            )
        return _STORED[stored]

    def nbytes(self, name: str) -> int:
        count: int = math.prod(self._files[name].get_slice(name).get_shape())
        return count * self.dtype(name).itemsize

    def read(self, name: str) -> Array:
        self.dtype(name)  # the library's own refusal names neither the tensor nor its dtype
        array: Array = self._files[name].get_tensor(name)
        return array


def _weight_map(index: Path) -> dict[str, str]:
    refuse_lfs_pointer(index)
    match orjson.loads(index.read_text("utf-8-sig")):
        case {"weight_map": dict(homes)} if all(isinstance(s, str) for s in homes.values()):
            return homes
    raise ValueError("expected an index whose weight_map gives each tensor's file")


def check_can_save(path: Path, names: Mapping[str, object], metadata: Mapping[str, str]) -> None:
    """Raise ValueError for whatever would make a file that cannot be read back."""
    if _METADATA_KEY in names:
        raise ValueError(f"safetensors reserves the name {_METADATA_KEY}; rename that tensor")
    if path.name.endswith(INDEX_ENDING):
        raise ValueError("expected a name for one safetensors file, got that of a shards' index")
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise ValueError(f"metadata: expected strings, got {key!r}: {value!r}")


def save(path: Path, tensors: dict[str, Array], metadata: Mapping[str, str]) -> None:
    check_can_save(path, tensors, metadata)
    try:
        with replacing(path) as scratch:
            safetensors.numpy.save_file(tensors, scratch, dict(metadata) or None)
    except safetensors.SafetensorError as error:
        raise OSError(f"{path}: cannot write it: {error}") from None
    except OSError as error:  # its message would name the temporary file
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
