"""What the executor needs from a back end."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from opserve_kernels.dtypes import HostArray
from opserve_kernels.formula.kernel import Kernel
from opserve_kernels.steps import Matmul, Reduce

# Flat and contiguous: a NumPy array, or whatever the back end keeps on its device.
Array = Any

CACHED_KERNELS = 256


class Backend(ABC):
    name: str
    device: str  # "cpu" or "cuda:N"
    description: str  # the hardware, for people
    memory_bytes: int
    on_host: bool  # computes in host memory, so nothing needs to be uploaded

    @abstractmethod
    def used_bytes(self) -> int:
        """The device memory that this process holds. Any thread may ask."""

    @abstractmethod
    def empty(self, dtype: str, size: int) -> Array: ...

    @abstractmethod
    def upload(self, source: HostArray) -> Array:
        """A copy in the back end's own memory."""

    @abstractmethod
    def download(self, source: Array, target: HostArray) -> None:
        """Copy out of either kind of memory. The copy is complete on return."""

    @abstractmethod
    def launch(
        self, kernel: Kernel, size: int, arguments: Sequence[Any], results: Sequence[Array]
    ) -> None:
        """Run a kernel. Dense arguments and results may be in host memory on any back end, and
        a result may be the same array as a dense argument."""

    @abstractmethod
    def matmul(self, step: Matmul, a: Array, b: Array, out: Array) -> None: ...

    @abstractmethod
    def reduce(self, step: Reduce, source: Array, out: Array) -> None: ...

    def finish(self) -> None:  # noqa: B027
        """Wait for all work that was started."""

    def pin(self, memory: HostArray) -> None:  # noqa: B027
        """Prepare long-lived host memory for fast transfers."""

    def unpin(self, memory: HostArray) -> None:  # noqa: B027
        """Undo `pin`, before the memory is unmapped."""
