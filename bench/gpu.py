"""Time each op on a GPU beside PyTorch and a device-to-device copy, a model beside PyTorch, and a
whole call beside its upload and download.

It prints Markdown, and exits with 1 if a target is missed.

    python -m bench.gpu [--mib 256] [OP ...]
"""

import argparse
import functools
import importlib
import mmap
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bench.gpu_cases import CASES, OPS, PYTORCH, make_case
from bench.gpu_model import Encoder
from opserve_kernels.backends.cuda.backend import CudaBackend
from opserve_kernels.backends.cuda.gpu import Gpu
from opserve_kernels.compiler.tasks import Pass, Task, reads_of
from opserve_kernels.dtypes import HALVES, HostArray
from opserve_kernels.errors import BackendError
from opserve_kernels.execute import execute
from opserve_kernels.ir.steps import Product
from opserve_kernels.local import run_on
from opserve_kernels.source import example_dtypes

Work = Callable[[], object]

DTYPES = ("float32", *HALVES)
ROUNDS, CALLS = 7, 10
COPY_SHARE = {"float32": 0.85, "float16": 0.70, "bfloat16": 0.70}
ELEMENTWISE_SLOWDOWN, PRODUCT_SLOWDOWN = 1.10, 1.05
MODEL, TOKENS = Encoder(), ((1, 16), (1, 128), (32, 128), (1, 512))


class QueueingBackend(CudaBackend):
    """Does not wait after a call, so that the GPU is never idle while Python makes the next."""

    def finish(self) -> None:
        pass


class Rig(NamedTuple):
    backend: QueueingBackend
    seconds: Callable[[Work], float]  # of one call's work on the device
    copy: Callable[[int, int, int], object]  # target, source, bytes
    torch: Any  # None if PyTorch cannot use the GPU
    torch_device: str = "cuda"


class Row(NamedTuple):
    case: str
    dtype: str
    kind: str  # "elementwise", "product" or "other", which has no target
    seconds: float
    copy_share: float
    slowdown: float | None  # our time over PyTorch's

    @property
    def misses(self) -> list[str]:
        limit = {"elementwise": ELEMENTWISE_SLOWDOWN, "product": PRODUCT_SLOWDOWN}.get(self.kind)
        missed = {
            "bandwidth": self.kind == "elementwise" and self.copy_share < COPY_SHARE[self.dtype],
            "PyTorch": limit and self.slowdown and self.slowdown > limit,
        }
        return [target for target, is_missed in missed.items() if is_missed]

    def __str__(self) -> str:
        share = "" if self.kind == "product" else f"{self.copy_share:.0%}"
        slowdown = "" if self.slowdown is None else f"{self.slowdown:.2f}"
        cells = (self.case, self.dtype, f"{self.seconds * 1e3:.3f}", share, slowdown)
        return f"| {' | '.join(cells)} | {', '.join(self.misses)} |"


def to_torch(rig: Rig, array: HostArray) -> Any:
    dtype = getattr(rig.torch, "bool" if array.dtype == np.uint8 else array.dtype.name)
    return rig.torch.from_numpy(array.view(np.uint8)).to(rig.torch_device).view(dtype)


def copy_rate(rig: Rig, nbytes: int) -> float:
    """The bytes read and written in a second."""
    source, target = (rig.backend.empty("uint8", nbytes) for _ in range(2))
    return 2 * nbytes / rig.seconds(lambda: rig.copy(target.address, source.address, nbytes))


def _is_elementwise(tasks: Sequence[Task]) -> bool:
    """Whether they are one map, which transposes nothing."""
    task = tasks[0]
    if len(tasks) > 1 or not isinstance(task, Pass) or task.totals:
        return False
    return all(stride in (0, 1) for access in task.sources for _, stride in access.layout[:1])


def time_op(rig: Rig, case: str, dtype: str, nbytes: int, copied_per_second: float) -> Row | None:
    """None if the op does no work in this dtype."""
    program, attrs, inputs = make_case(case, dtype, nbytes)
    executable = rig.backend.compile(program)
    plan = executable.plan
    if not plan.tasks:
        return None
    resident = {name: rig.backend.upload(array.reshape(-1)) for name, array in inputs.items()}
    seconds = rig.seconds(
        lambda: execute(executable, [attrs], resident, {}, resident=inputs, keep=program.results)
    )
    read = {storage for task in plan.tasks for storage in reads_of(task)}
    moved = [*read.intersection(plan.inputs), *plan.results]
    share = sum(storage.nbytes for storage in moved) / seconds / copied_per_second
    slowdown = None
    if rig.torch and case in PYTORCH:
        tensors = [to_torch(rig, array) for array in inputs.values()]
        slowdown = seconds / rig.seconds(lambda: PYTORCH[case](rig.torch.ops.aten, *tensors))
    only_products = all(isinstance(task, Product) for task in plan.tasks)
    kind = "elementwise" if _is_elementwise(plan.tasks) else "product" if only_products else "other"
    return Row(case, dtype, kind, seconds, share, slowdown)


def time_ops(rig: Rig, names: Sequence[str], nbytes: int, rate: float) -> Iterator[Row]:
    for case, (name, _) in sorted(CASES.items()):
        for dtype in DTYPES:
            wanted = name in names and dtype in example_dtypes(OPS[name])
            if wanted and (row := time_op(rig, case, dtype, nbytes, rate)):
                yield row


def time_model(rig: Rig, batch: int, length: int) -> str:
    """A row of its table. The tokens and weights are on the device, and the result stays there."""
    inputs = MODEL.inputs(batch, length)
    program, attrs = MODEL.program(inputs)
    executable = rig.backend.compile(program)
    resident = {name: rig.backend.upload(array.reshape(-1)) for name, array in inputs.items()}
    run = functools.partial(
        execute, executable, attrs, resident, {}, resident=inputs, keep=program.results
    )
    seconds, slowdown = rig.seconds(run), ""
    if rig.torch:
        tensors = {name: to_torch(rig, array) for name, array in inputs.items()}
        theirs = functools.partial(MODEL.in_pytorch, rig.torch, tensors)
        expected = theirs().cpu().numpy().ravel()
        (result,), ours = run().values(), np.empty_like(expected)
        rig.backend.download(result, ours)
        np.testing.assert_allclose(ours, expected, 0, 1e-4 * abs(expected).max())
        slowdown = f"{seconds / rig.seconds(theirs):.2f}"
    return f"| {batch}×{length} | {seconds * 1e3:.3f} | {slowdown} |"


def time_whole_call(backend: CudaBackend, nbytes: int) -> Mapping[str, float]:
    """By the clock, since the host's share counts. The memory is shared and pinned, as served."""
    x, out = (np.frombuffer(mmap.mmap(-1, nbytes), np.float32) for _ in range(2))
    x[:], staged = 1, backend.empty("float32", x.size)

    def in_turn() -> None:
        backend.gpu.copy_in(staged.address, x.ctypes.data, nbytes, 0)
        backend.download(staged, out)

    def wall_seconds(work: Work) -> float:
        start = time.perf_counter()
        work()
        backend.gpu.synchronize()
        return time.perf_counter() - start

    works: dict[str, Work] = {
        "upload, then download": in_turn,
        "gelu": lambda: run_on(backend, OPS["gelu"], {"x": x}, {}, None, {"out": out}),
    }
    for array in (x, out):
        backend.pin(array)
    try:
        return {
            name: statistics.median(wall_seconds(work) for _ in range(ROUNDS))
            for name, work in works.items()
        }
    finally:
        for array in (x, out):
            backend.unpin(array)


def report(rig: Rig, names: Sequence[str], nbytes: int) -> bool:
    """Whether every target that could be measured was met."""
    rate = copy_rate(rig, nbytes)
    peer = f"PyTorch {rig.torch.__version__}" if rig.torch else "no PyTorch that can use the GPU"
    print(f"{rig.backend.description}; {peer}; a copy moves {rate / 1e9:.0f} GB/s\n")
    print("| op | dtype | ms | of copy bandwidth | time / PyTorch's | targets missed |")
    print("|---|---|--:|--:|--:|---|")
    misses = 0
    for row in time_ops(rig, names, nbytes, rate):
        print(row, flush=True)
        misses += len(row.misses)
    if set(names) == set(OPS):
        print("\n| MiniLM's shapes, tokens | ms | time / PyTorch's |\n|---|--:|--:|")
        for shape in TOKENS:
            print(time_model(rig, *shape), flush=True)
    whole = time_whole_call(rig.backend, nbytes)
    misses += whole["gelu"] >= whole["upload, then download"]
    times = "; ".join(f"{name}: {seconds * 1e3:.2f} ms" for name, seconds in whole.items())
    print(f"\n{nbytes / 2**20:g} MiB from shared memory to shared memory. {times}")
    print(f"\nTargets missed: {misses}" + ("" if rig.torch else "; PyTorch's were not checked"))
    return not misses


def open_rig() -> Rig:
    try:
        torch: Any = importlib.import_module("torch")  # first, so that its CUDA libraries load
    except ImportError:
        torch = None
    backend = QueueingBackend(Gpu(0))
    cuda = importlib.import_module("cupy").cuda
    if torch := torch if torch and torch.cuda.is_available() else None:
        products = torch.backends.cuda.matmul
        products.allow_tf32 = False
        products.allow_fp16_reduced_precision_reduction = False
        products.allow_bf16_reduced_precision_reduction = False

    def event_seconds(work: Work) -> float:
        start, end = cuda.Event(), cuda.Event()
        work()  # compiles at first, and then keeps the GPU busy as the clock starts
        start.record()
        for _ in range(CALLS):
            work()
        end.record()
        end.synchronize()
        return float(cuda.get_elapsed_time(start, end)) / 1e3 / CALLS

    def copy(target: int, source: int, nbytes: int) -> None:
        cuda.runtime.memcpyAsync(target, source, nbytes, cuda.runtime.memcpyDeviceToDevice, 0)

    return Rig(
        backend, lambda work: statistics.median(map(event_seconds, [work] * ROUNDS)), copy, torch
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("ops", nargs="*", metavar="OP", help="by default, all, and a model")
    parser.add_argument("--mib", type=int, default=256, help="the size of a tensor (default: 256)")
    arguments = parser.parse_args()
    if unknown := set(arguments.ops) - set(OPS):
        parser.error(f"unknown op {min(unknown)!r}; see `opserve ops`")
    if arguments.mib < 1:
        parser.error(f"--mib: expected at least 1, got {arguments.mib}")
    try:
        rig = open_rig()
    except BackendError as error:
        print(f"bench.gpu needs a GPU: {error}", file=sys.stderr)
        return 2
    return 0 if report(rig, arguments.ops or list(OPS), arguments.mib << 20) else 1


if __name__ == "__main__":
    sys.exit(main())
