"""Each op as a model of the Open Inference Protocol.

Metadata cannot say "any rank" or "any dtype". So a model advertises the shape [-1] and FP32, an
alias such as `gelu.fp16` advertises another dtype, and every rank and dtype is accepted by all.
A stored op has no aliases, and advertises what its file declares. Its weights may be given, but are
not listed, or perf_analyzer would send them with every call.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from opserve.dtypes import V2_NAMES
from opserve.problems import ProblemError
from opserve.store.snapshot import Snapshot
from opserve_kernels.dtypes import SHORT_NAMES
from opserve_kernels.errors import quote
from opserve_kernels.ops.record import Op
from opserve_kernels.source import example_program


class V2Model(NamedTuple):
    name: str
    op: Op
    dtype: str | None  # None for a stored op
    version: int
    versions: list[int]  # those that are kept

    @classmethod
    def at(cls, snapshot: Snapshot, path_params: Mapping[str, str]) -> "V2Model":
        model, version = path_params["model"], path_params.get("version")
        stem = model.partition("@")[0]
        if snapshot.key_of(stem) or snapshot.history(stem):
            name, dot, suffix = model, "", ""
        else:
            name, dot, suffix = model.partition(".")
        kept = snapshot.history(snapshot.key_of(stem) or stem)
        is_kept = name == stem and version in [str(number) for number in kept]
        op = snapshot.find(f"{name}@{version}" if is_kept else name)
        is_stored, number = snapshot.key_of(op.name) is not None, snapshot.number_of(op.name)
        if dot and suffix not in (suffixes := [] if is_stored else _suffixes(op)):
            known = ", ".join(f"{name}.{short}" for short in suffixes) or name
            raise ProblemError("unknown_op", f"expected {known}, got the suffix {quote(suffix)}")
        kept = kept or [number]
        if version not in (None, str(number)):
            detail = f"{name}: expected version {' or '.join(map(str, kept))}, got {quote(version)}"
            raise ProblemError("not_found", detail)
        return cls(
            model, op, None if is_stored else SHORT_NAMES.get(suffix, "float32"), number, kept
        )

    def _shape(self, name: str) -> list[int]:
        declared = self.op.stored.declared_shapes.get(name, [-1])
        return [size if isinstance(size, int) else -1 for size in declared]

    def _inputs(self) -> dict[str, str]:
        inputs = self.op.inputs.items()
        if self.dtype is None:
            return {name: V2_NAMES[i.usual_dtype] for name, i in inputs if not i.optional}
        return {name: V2_NAMES[self.dtype if i.is_float else i.dtypes[0]] for name, i in inputs}

    def _outputs(self) -> dict[str, str]:
        if self.dtype is None and self.op.derived_from:
            floats = {n: t for n, t in self._inputs().items() if f"{n}_grad" in self.op.outputs}
            return {f"{name}_grad": datatype for name, datatype in floats.items()}
        if self.dtype is None:
            return {name: V2_NAMES[dtype] for name, dtype in self.op.stored.output_dtypes.items()}
        if self.op.derived_from:  # its example may leave out an input, and so that one's gradient
            return dict.fromkeys(self.op.outputs, V2_NAMES[self.dtype])
        results = example_program(self.op, self.dtype).results
        return {name: V2_NAMES[result.dtype] for name, result in results.items()}

    def metadata(self) -> dict[str, Any]:
        def listed(datatypes: Mapping[str, str]) -> list[dict[str, Any]]:
            return [
                {"name": n, "datatype": t, "shape": self._shape(n)} for n, t in datatypes.items()
            ]

        tensors = {"inputs": listed(self._inputs()), "outputs": listed(self._outputs())}
        return {
            "name": self.name,
            "versions": [str(number) for number in self.versions],
            "platform": "opserve",
            **tensors,
        }

    def config(self) -> dict[str, Any]:
        """Triton's model configuration, which perf_analyzer reads."""

        def entry(name: str, datatype: str) -> dict[str, Any]:
            return {"name": name, "data_type": f"TYPE_{datatype}", "dims": self._shape(name)}

        return {
            "name": self.name,
            "platform": "opserve",
            "max_batch_size": 0,
            "input": [
                entry(name, datatype) | {"optional": self.op.inputs[name].optional}
                for name, datatype in self._inputs().items()
            ],
            "output": [entry(name, datatype) for name, datatype in self._outputs().items()],
        }


def _suffixes(op: Op) -> list[str]:
    taken = {dtype for declared in op.inputs.values() for dtype in declared.dtypes}
    return [short for short, dtype in SHORT_NAMES.items() if dtype in taken]
