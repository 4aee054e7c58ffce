"""The ops that a service or a graph may use, by name."""

import copy
import functools
import importlib
import pkgutil
from collections.abc import Iterable, Iterator, Mapping

from opserve_kernels import ops
from opserve_kernels.errors import OpError, unknown_name
from opserve_kernels.ops.derived import gradient_op
from opserve_kernels.ops.elementwise import Elementwise
from opserve_kernels.ops.record import Op


class Registry(Mapping[str, Op]):
    """The ops by name. It adds a derived gradient op for each op that has no explicit one."""

    def __init__(self, records: Iterable[Op]) -> None:
        self._ops = {op.name: op for op in records}
        for op in list(self._ops.values()):
            if op.reference.gradient_bound:
                self._ops.setdefault(
                    f"{op.name}_grad", gradient_op(op, op.reference.gradient_bound)
                )
        self._fixed = self._ops
        self._models: dict[str, Op] = {}
        self._derived: dict[str, Op] = {}  # the models' gradient ops, once they are asked for

    def with_models(self, models: Iterable[Op]) -> "Registry":
        """A registry with these ops and some models.

        A model hides any op of the same name, and that op's gradient, but is never used as another
        op's gradient. Its own `<name>_grad` can be called, but is not listed. Nor is a model with
        `@` in its name, which is an earlier version.
        """
        extended = copy.copy(self)
        extended._models, extended._derived = {op.name: op for op in models}, {}
        hidden = {f"{name}_grad" for name in extended._models}
        extended._ops = {n: op for n, op in self._fixed.items() if n not in hidden}
        extended._ops |= {name: op for name, op in extended._models.items() if "@" not in name}
        return extended

    def is_model(self, name: str) -> bool:
        return name in self._models

    def gradient_of(self, name: str) -> Op | None:
        if (model := self._models.get(name)) is None:
            return self._fixed.get(f"{name}_grad")
        if model.reference.gradient_bound and name not in self._derived:
            self._derived[name] = gradient_op(model, model.reference.gradient_bound)
        return self._derived.get(name)

    def __getitem__(self, name: str) -> Op:
        if op := self._ops.get(name) or self._models.get(name):
            return op
        model = self._models.get(name.removesuffix("_grad"))
        # The gradient op's own input of this name would hide the model's.
        is_offered = model and f"{model.outputs[0]}_grad" not in model.inputs
        if model and is_offered and (gradient := self.gradient_of(model.name)):
            return gradient
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._ops))

    def __len__(self) -> int:
        return len(self._ops)

    def find(self, name: str) -> Op:
        if (op := self.get(name)) is None:
            raise OpError(unknown_name("op", name, self))
        return op


@functools.cache
def builtin_ops() -> Registry:
    """The registry of every op in this folder. Call it once, and pass the result on."""
    names = (f"{ops.__name__}.{module.name}" for module in pkgutil.iter_modules(ops.__path__))
    values = (value for name in names for value in vars(importlib.import_module(name)).values())
    records = (value.op if isinstance(value, Elementwise) else value for value in values)
    return Registry(record for record in records if isinstance(record, Op))
