"""Let a result take the memory of the input that it replaces, as a weight does in training.

Overwriting an input cannot be undone, so the maps that compute such results run last. By then every
check has passed and every other result is complete, and the caller decides whether to go on.
"""

from collections.abc import Collection, Mapping, Sequence

from opserve_kernels.compiler.tasks import Pass, Task, reads_of
from opserve_kernels.ir.steps import Map, Step
from opserve_kernels.ir.tensor import Storage, Tensor

# Updates that would save less memory than this are not worth a second plan.
LEAST_SAVED_BYTES = 1 << 20


def replaced_inputs(
    inputs: Mapping[str, Tensor], results: Mapping[str, Tensor], replaces: Mapping[str, str]
) -> dict[Storage, Storage]:
    """The input that each result replaces, if they are alike and neither is wanted otherwise."""
    wanted = {result.storage for result in results.values()}
    others = {result.storage for name, result in results.items() if name not in replaces}
    pairs = ((results[new].storage, inputs[old].storage) for new, old in replaces.items())
    return {
        new: old
        for new, old in pairs
        if (new.dtype, new.size) == (old.dtype, old.size)
        and new not in others
        and old not in wanted
    }


def split(
    steps: Sequence[Step], wanted_first: Collection[Storage]
) -> tuple[list[Step], list[Step]]:
    """The steps before the decision, and the maps that nothing before it needs."""
    early: list[Step] = []
    late: list[Step] = []
    needed = set(wanted_first)
    for step in reversed(steps):
        if isinstance(step, Map) and step.out.storage not in needed:
            late.append(step)
        else:
            early.append(step)
            needed.update([tensor.storage for tensor in step.reads])
    return early[::-1], late[::-1]


def overwrites(late: Sequence[Task], replaced: Mapping[Storage, Storage]) -> dict[Storage, Storage]:
    """The results in `replaced` that may be written over their inputs. No later pass may read that
    input, and the result's own pass may read only the element that it is about to write."""
    allowed: dict[Storage, Storage] = {}
    still_needed: set[Storage] = set()
    for task in reversed(late):
        assert isinstance(task, Pass)
        still_needed.update([access.storage for access in task.sources if not access.is_whole])
        for result in task.results:
            if (old := replaced.get(result.storage)) and old not in still_needed:
                allowed[result.storage] = old
        still_needed.update(reads_of(task))
    return allowed
