"""Write a file whole or not at all."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch file, in a folder of its own, which becomes `path` only if all goes well. It gets
    the mode of the file that it replaces, or of any new file, whatever its writer sets."""
    target = path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        scratch = Path(folder, path.name)
        scratch.touch()
        mode = (target if target.exists() else scratch).stat().st_mode
        yield scratch
        scratch.chmod(mode)
        scratch.replace(target)
