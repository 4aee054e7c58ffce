"""Say what each task of a plan computes, and for which nodes."""

from collections.abc import Mapping
from typing import NamedTuple

from opserve_kernels.compiler.program import Plan, Program
from opserve_kernels.compiler.tasks import Blocked, Pass, Task, parts_of, reads_of, writes_of
from opserve_kernels.ir.steps import Attend, Check, Product, Step, TopK
from opserve_kernels.ir.tensor import Storage


class Kernel(NamedTuple):
    nodes: list[str]
    kind: str


def _kind(task: Task) -> str:
    if isinstance(task, Blocked | Attend):
        return "attention"
    parts = parts_of(task)
    if any(isinstance(part, Product) for part in parts):
        return "product"
    if isinstance(parts[0], Pass):
        is_reduction = any(isinstance(part, Pass) and part.totals for part in parts)
        return "reduction" if is_reduction else "map"
    return "top_k" if isinstance(task, TopK) else type(parts[0]).__name__.lower()


def _made_by(task: Task, steps: Mapping[Storage, Step]) -> set[Storage]:
    """A fused task names only what it reads and writes. Its other steps lie between the two."""
    if isinstance(task, Check):
        return set(reads_of(task))
    made, read, waiting = set(), set(reads_of(task)), writes_of(task)
    while waiting:
        if (storage := waiting.pop()) in steps and storage not in made:
            made.add(storage)
            waiting += [t.storage for t in steps[storage].reads if t.storage not in read]
    return made


def kernels_of(program: Program, plan: Plan) -> list[Kernel]:
    """One for each task. The program must have been lowered with its origins."""
    assert program.origins is not None
    steps = {step.out.storage: step for step in program.steps if not isinstance(step, Check)}
    # The first part of a long reduction writes partial totals, which belong to no step.
    for task in reversed(plan.tasks):
        for part in reversed(parts_of(task)):
            if isinstance(part, Pass) and part.totals and part.totals[0] in steps:
                steps.update((s, steps[part.totals[0]]) for s in reads_of(part) if s.id < 0)
    kernels = []
    for task in plan.tasks:
        ids = sorted(steps[storage].out.id for storage in _made_by(task, steps))
        kernels.append(Kernel(list(dict.fromkeys(map(program.origins.of, ids))), _kind(task)))
    return kernels
