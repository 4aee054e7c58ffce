"""Run an executable on named arrays."""

import functools
import time
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opserve_kernels.backends.base import Array, Executable
from opserve_kernels.dtypes import DTYPE_NAMES, HostArray
from opserve_kernels.ops.attrs import Attrs

NEVER = np.zeros(1, np.uint8)
_COPIED_AT_ONCE = 1 << 19  # elements, between two chances to pause


class InPlace(NamedTuple):
    """Permission to write kept results over inputs, where the plan allows it."""

    inputs: Collection[str]  # resident ones whose memory nothing else uses, not even another input
    # A result of one bool. If it is false no input is written, and the kept results are unusable.
    # The other results are made whatever it is, so a run copies if they need what is written.
    condition: str | None
    on_commit: Callable[[], None]  # once this is called, the run must be taken to its end


class Binding:
    """An executable, and those of its inputs that are the same in every run, such as weights."""

    def __init__(self, executable: Executable, fixed: Mapping[str, Array]) -> None:
        self.executable = executable
        program, plan = executable.program, executable.plan
        slots = {storage: slot for slot, storage in enumerate((*plan.inputs, *plan.results))}
        self._arrays: list[Array] = [None] * len(slots)
        self._inputs = {name: slots[tensor.storage] for name, tensor in program.inputs.items()}
        self._results = {name: slots[tensor.storage] for name, tensor in program.results.items()}
        self._overwrites = {slots[old]: slots[new] for new, old in plan.overwrites.items()}
        self._varying = [pair for pair in self._inputs.items() if pair[0] not in fixed]
        for storage, values in program.constants.items():
            self._arrays[slots[storage]] = values
        for name, array in fixed.items():
            self._arrays[self._inputs[name]] = array

    def run(
        self,
        attrs: Sequence[Attrs],
        inputs: Mapping[str, Array],
        outputs: Mapping[str, HostArray],
        pause: HostArray,
        resident: Collection[str] = (),
        keep: Collection[str] = (),
        seconds: list[float] | None = None,
        in_place: InPlace | None = None,
        report: Callable[[], object] | None = None,
    ) -> Generator[object, None, dict[str, Array]]:
        """Fill `outputs`, and return the results in `keep` in memory that the back end owns.

        All arrays are flat and contiguous. Inputs are host memory, apart from those in `resident`,
        which an earlier run returned. Without `in_place` no input is written, so kept values may
        share memory. It yields soon after `pause` is set, and may be resumed or closed. Each task's
        time, without the pauses, is added to `seconds`, and it then yields `report()`.
        """
        executable, results, arrays = self.executable, self._results, self._arrays.copy()
        for name, slot in self._varying:
            arrays[slot] = inputs[name]
        if in_place and in_place.condition is not None and executable.plan.has_late_results:
            in_place = None
        kept = (yield from self._own(arrays, resident, keep, pause, in_place)) if keep else {}
        copied = []
        for name, output in outputs.items():
            if arrays[results[name]] is None:
                arrays[results[name]] = output
            elif output.size:
                copied.append(name)
        commit = functools.partial(self._commit, arrays, in_place) if in_place else None
        run = executable.run(attrs, arrays, pause, by_task=seconds is not None, commit=commit)
        yield from run if seconds is None else _timed(run, seconds, report)
        for name in copied:
            if executable.backend.device == "cpu":
                yield from _copy(arrays[results[name]], outputs[name], pause)
            else:
                executable.backend.download(arrays[results[name]], outputs[name])
        return kept

    def _commit(self, arrays: list[Array], in_place: InPlace) -> bool:
        goes_on = np.ones(1, np.bool_)
        if in_place.condition is not None:
            self.executable.backend.download(arrays[self._results[in_place.condition]], goes_on)
        if goes_on[0]:
            in_place.on_commit()
        return bool(goes_on[0])

    def _own(
        self,
        arrays: list[Array],
        resident: Collection[str],
        keep: Collection[str],
        pause: HostArray,
        in_place: InPlace | None,
    ) -> Generator[None, None, dict[str, Array]]:
        """Give each result in `keep` a place in the back end's own memory."""
        backend, results = self.executable.backend, self.executable.program.results
        owned, kept = {self._inputs[name] for name in resident}, {}
        for name in in_place.inputs if in_place else ():
            if (slot := self._overwrites.get(self._inputs[name])) is not None:
                arrays[slot] = arrays[self._inputs[name]]
                owned.add(slot)
        for name in keep:
            slot = self._results[name]
            if (given := arrays[slot]) is None:
                arrays[slot] = backend.empty(results[name].dtype, results[name].size)
            elif slot not in owned and backend.device == "cpu":
                arrays[slot] = backend.empty(DTYPE_NAMES[given.dtype], given.size)
                yield from _copy(given, arrays[slot], pause)
            elif slot not in owned:
                arrays[slot] = backend.upload(given)
            owned.add(slot)
            kept[name] = arrays[slot]
        return kept


def _copy(source: HostArray, target: HostArray, pause: HostArray) -> Iterator[None]:
    for start in range(0, source.size, _COPIED_AT_ONCE):
        target[start : start + _COPIED_AT_ONCE] = source[start : start + _COPIED_AT_ONCE]
        if pause[0]:
            yield


def _timed(
    run: Generator[bool], seconds: list[float], report: Callable[[], object] | None
) -> Iterator[object]:
    spent, started = 0.0, time.perf_counter()
    try:
        for has_ended_a_task in run:
            spent += time.perf_counter() - started
            if has_ended_a_task:
                seconds.append(spent)
                spent = 0
                if report:
                    yield report()
            else:
                yield None
            started = time.perf_counter()
    finally:
        run.close()


def execute(
    executable: Executable,
    attrs: Sequence[Attrs],
    inputs: Mapping[str, Array],
    outputs: Mapping[str, HostArray],
) -> None:
    """Fill `outputs` from inputs in host memory, with no pause."""
    list(Binding(executable, {}).run(attrs, inputs, outputs, NEVER))
