"""Compile CUDA C with NVRTC, which needs no GPU, and cache the machine code on disk.

CuPy's own compiler is not used, since it adds -ftz=true and so flushes subnormals.
"""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any, Literal

from opserve_kernels.errors import BackendError

CACHED_FILES, CACHED_BYTES = 2048, 256 << 20
OPTIONS = ("--fmad=false", "--ftz=false", "--std=c++17")
INSTALL_HINT = "install opserve's `gpu` extra, or `gpu-cuda13` for CUDA 13"


def _nvrtc() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc


def nvrtc_version() -> str:
    try:
        _, major, minor = _nvrtc().nvrtcVersion()
    except (ImportError, RuntimeError, OSError):
        raise BackendError(f"NVRTC was not found; {INSTALL_HINT}") from None
    return f"{major}.{minor}"


def architecture_for(major: int, minor: int) -> str:
    """The architecture to compile for. Its code also runs on later GPUs of that major version."""
    _, known = _nvrtc().nvrtcGetSupportedArchs()
    if fitting := [number for number in known if 10 * major <= number <= 10 * major + minor]:
        return f"sm_{max(fitting)}"
    too_old = 10 * major + minor < min(known)
    advice = "the `gpu` extra goes back to 5.0" if too_old else "try the newest `gpu-cuda13` extra"
    raise BackendError(
        f"NVRTC {nvrtc_version()} cannot compile for compute capability {major}.{minor}; {advice}"
    )


def compile_source(source: str, architecture: str, product: Literal["CUBIN", "PTX"]) -> bytes:
    nvrtc = _nvrtc()
    options = [option.encode() for option in (f"--gpu-architecture={architecture}", *OPTIONS)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])

    def fetch(part: str) -> bytes:
        _, size = getattr(nvrtc, f"nvrtcGet{part}Size")(program)
        contents = bytearray(size)
        getattr(nvrtc, f"nvrtcGet{part}")(program, contents)
        return bytes(contents)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = fetch("ProgramLog").decode().strip("\0\n")
            raise BackendError(f"NVRTC {nvrtc_version()} failed for {architecture}: {log}")
        return fetch(product)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cache_folder() -> Path:
    if chosen := os.environ.get("OPSERVE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "opserve")


def cached_cubin(source: str, architecture: str) -> bytes:
    """Compile, or read from the cache. Each file starts with a digest, so damage is detected."""
    key = hashlib.sha256(repr((source, architecture, OPTIONS, nvrtc_version())).encode())
    path = cache_folder() / "cuda" / f"{key.hexdigest()}.kernel"
    with contextlib.suppress(OSError), path.open("rb") as file:
        # This code will run beside callers' tensors, so no other user may have written it.
        status = os.fstat(file.fileno())
        stored = file.read() if status.st_uid == os.geteuid() and not status.st_mode & 0o22 else b""
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    cubin = compile_source(source, architecture, "CUBIN")
    with contextlib.suppress(OSError):  # a read-only cache costs only time
        _store(path, hashlib.sha256(cubin).digest() + cubin)
    return cubin


def _store(path: Path, contents: bytes) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".kernel", delete=False) as partial:
        partial.write(contents)
    Path(partial.name).replace(path)
    stats, room = {file: file.stat() for file in path.parent.glob("*.kernel")}, CACHED_BYTES
    for newer, file in enumerate(sorted(stats, key=lambda file: -stats[file].st_mtime_ns)):
        room -= stats[file].st_size
        if room < 0 or newer >= CACHED_FILES:
            file.unlink()
