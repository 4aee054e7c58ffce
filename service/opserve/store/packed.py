"""Cache a version's weights in the packed layout of the CPU's matrix products.

All workers share the files. Any may be deleted, and one that is damaged is made again.
"""

import fcntl
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from opserve.store import durable, tensors
from opserve_kernels.backends.panels import Packing, pack
from opserve_kernels.dtypes import DTYPE_NAMES, HostArray, Spec

FOLDER = "packed"
_log = logging.getLogger("opserve")


def _key(packing: Packing) -> str:
    """It names the layout too, since files outlast a release and may move to another CPU."""
    return f"{packing.name} {'transposed' if packing.is_transposed else 'plain'} {packing.width}"


class PackedWeights:
    """The packed files of one version.

    Each is named after its checksum, and holds the packed matrices that one program first needed.
    """

    def __init__(self, version: Path, weights: Mapping[str, HostArray]) -> None:
        self._folder, self._weights = version / FOLDER, weights
        self._arrays: dict[str, HostArray] = {}
        self._opened: set[Path] = set()

    def get(self, packings: Sequence[Packing]) -> list[HostArray]:
        if self._missing(packings):
            try:
                self._share(packings)
            except OSError as error:
                _log.warning("this worker keeps packed weights to itself: %s", error)
                for key, packing in self._missing(packings).items():
                    self._arrays[key] = pack(self._weights[packing.name], packing)
        return [self._arrays[_key(packing)] for packing in packings]

    def _missing(self, packings: Sequence[Packing]) -> dict[str, Packing]:
        return {_key(packing): packing for packing in packings if _key(packing) not in self._arrays}

    def _share(self, packings: Sequence[Packing]) -> None:
        self._folder.mkdir(exist_ok=True)
        with (self._folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for path in set(self._folder.glob("*.safetensors")) - self._opened:
                if path.stem == f"{durable.checksum_of(path):08x}":
                    self._open(path)
                else:
                    path.unlink()
            if missing := self._missing(packings):
                self._open(self._write(missing))

    def _open(self, path: Path) -> None:
        self._arrays.update(tensors.map_flat(path))
        self._opened.add(path)

    def _write(self, packings: Mapping[str, Packing]) -> Path:
        specs = {
            key: Spec(DTYPE_NAMES[self._weights[packing.name].dtype], (packing.size,))
            for key, packing in packings.items()
        }
        parts = tensors.encode_lazily(
            specs, lambda key: pack(self._weights[packings[key].name], packings[key])
        )
        unfinished = self._folder / "unfinished"
        try:
            unfinished.unlink(missing_ok=True)  # a worker that was killed may have left one
            checksum = durable.write(unfinished, parts, sync=False)
            return unfinished.rename(self._folder / f"{checksum:08x}.safetensors")
        finally:
            unfinished.unlink(missing_ok=True)
