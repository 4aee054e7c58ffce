"""What each argument of a kernel means, for the comments that `opserve source` prints."""

import inspect
from collections.abc import Iterator
from typing import Any

from opserve_kernels.compiler.program import Program
from opserve_kernels.compiler.tasks import Access, Pass
from opserve_kernels.ir.formula.kernel import Kernel
from opserve_kernels.ir.parameter import Parameter
from opserve_kernels.ir.tensor import Storage
from opserve_kernels.ops.attrs import Attrs

_REDUCERS = {"sum": "sums", "max": "maxima", "min": "minima"}


class _WatchedAttrs:
    """A proxy for an op's attributes that records which are read, including by its methods."""

    def __init__(self, attrs: Attrs) -> None:
        self._attrs = attrs
        self._read: dict[str, object] = {}

    def __getattr__(self, name: str) -> Any:
        if name in vars(self._attrs):
            return self._read.setdefault(name, getattr(self._attrs, name))
        member = inspect.getattr_static(type(self._attrs), name)
        return member.__get__(self) if hasattr(member, "__get__") else member


def _name_in_formula(kernel: Kernel, operand: int) -> str | None:
    """An argument's name in the op's own formula. A primitive's names, such as `a`, are skipped."""
    for formula, arguments, _ in kernel.stages:
        is_an_ops = getattr(formula, "__module__", "").startswith(f"{__package__}.ops.")
        if operand in arguments and is_an_ops and inspect.isfunction(formula):
            names, place = inspect.getfullargspec(formula).args, arguments.index(operand)
            if place < len(names):
                return names[place]
    return None


class Legends:
    """Describes the passes of one op's program. Ask for them in the order in which they run."""

    def __init__(self, program: Program, attrs: Attrs) -> None:
        self._attrs = attrs
        self._names = dict.fromkeys(program.constants, "a table of constants")
        self._names |= {t.storage: f"the output {name}" for name, t in program.results.items()}
        self._names |= {t.storage: f"the input {name}" for name, t in program.inputs.items()}
        self._temporaries = 0

    def of(self, task: Pass, backend: str) -> list[str]:
        """A line for each argument, which starts with the name that it has in the source."""
        rows = list(self._arguments(task))
        if backend == "cuda":
            labels = [field for field, _, _ in rows]
        else:
            labels = list(_llvm_labels([kind for _, kind, _ in rows]))
        width = max(map(len, labels))
        return [f"{label:{width}}  {row[2]}" for label, row in zip(labels, rows, strict=True)]

    def _arguments(self, task: Pass) -> Iterator[tuple[str, str, str]]:
        """Each one's field in CUDA, its kind and its meaning."""
        for number, operand in enumerate(task.operands):
            if isinstance(operand, Access):
                yield f"in{number}", "tensor", self._tensor(operand.storage)
            elif operand.kind != "position":
                name = _name_in_formula(task.kernel, number)
                yield f"in{number}", operand.kind, self._parameter(operand, name)
        for number, result in enumerate(task.results):
            yield f"out{number}", "tensor", self._tensor(result.storage)
        for number, (reducer, along_rows, _) in enumerate(task.kernel.reductions):
            what = f"{_REDUCERS[reducer]} {'along rows' if along_rows else 'down columns'}"
            yield f"totals{number}", "tensor", f"{self._tensor(task.totals[number])}: {what}"

    def _tensor(self, storage: Storage) -> str:
        if storage not in self._names:
            self._temporaries += 1
            self._names[storage] = f"temporary {self._temporaries}"
        return self._names[storage]

    def _parameter(self, parameter: Parameter, name: str | None) -> str:
        value = parameter.read(watched := _WatchedAttrs(self._attrs))
        if parameter.kind == "draws":
            return f"the key of the random draws: seed, offset and stream {value.stream}"
        read = ", ".join(f"{attr}={given}" for attr, given in watched._read.items())
        origin = f"from {read}" if read else "in this example"
        return f"{name} = {value}, {origin}" if name else f"{value}, {origin}"


def _llvm_labels(kinds: list[str]) -> Iterator[str]:
    for place, kind in enumerate(kinds):
        before = kinds[:place]
        slot = before.count("scalar") + 2 * before.count("draws")
        yield {
            "tensor": f"%stream{before.count('tensor')}",
            "scalar": f"%scalar{slot}",
            "draws": f"%scalar{slot}, %scalar{slot + 1}",
        }[kind]
