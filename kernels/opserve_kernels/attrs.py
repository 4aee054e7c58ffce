"""The base of every op's attributes, and the field types that several ops share."""

import secrets
from collections.abc import Hashable
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import BeforeValidator, Field
from pydantic_core import PydanticCustomError

from opserve_kernels.arguments import Arguments
from opserve_kernels.dtypes import SHORT_NAMES
from opserve_kernels.formula.philox import Draws


def _not_boolean(value: object) -> object:
    if isinstance(value, bool | np.bool_):
        raise PydanticCustomError("number_type", "Input should be a number")
    return int(value) if isinstance(value, np.integer) else value  # pydantic would lose digits


def _axes_from_text(value: object) -> object:
    if isinstance(value, str) and ("," in value or value.startswith("[")):
        return [part for part in value.strip("[]").split(",") if part.strip()]
    return _not_boolean(value)


def _full_dtype_name(value: object) -> object:
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, type) and issubclass(value, np.generic):
        return value.__name__
    return SHORT_NAMES.get(value.lower(), value.lower()) if isinstance(value, str) else value


NOT_BOOLEAN = BeforeValidator(_not_boolean)
Real = Annotated[float, NOT_BOOLEAN]
Fraction = Annotated[float, Field(ge=0, le=1), NOT_BOOLEAN]
Integer = Annotated[int, NOT_BOOLEAN]
Axes = Annotated[int | tuple[Integer, ...] | None, BeforeValidator(_axes_from_text)]
FloatDtype = Annotated[
    Literal["float16", "bfloat16", "float32", "float64"], BeforeValidator(_full_dtype_name)
]
Seed = Annotated[int, Field(ge=0, lt=2**64), NOT_BOOLEAN]

# With the floats, these reach kernels as arguments, so changing them compiles nothing.
_COUNTERS = frozenset({"seed", "fix_seed", "offset", "step"})


class Attrs(Arguments):
    kind: ClassVar[str] = "attribute"

    @property
    def has_drawn_seed(self) -> bool:
        """Whether the same request would get other attributes another time."""
        return False

    def structure(self) -> Hashable:
        """The values that decide which steps an op lowers to."""
        fields = vars(self).items()
        return tuple([v for name, v in fields if type(v) is not float and name not in _COUNTERS])

    def as_used(self) -> dict[str, Any]:
        """Every attribute's value, from which the same call can be made again."""
        return dict(vars(self))


class RandomAttrs(Attrs):
    seed: Seed | None = Field(None, description="The random key. Left out, one is drawn.")
    offset: Annotated[int, Field(ge=0, lt=2**32), NOT_BOOLEAN] = Field(
        0, description="Selects an independent stream under the same seed, such as a step number."
    )
    fix_seed: bool = Field(True, description="Paddle's legacy switch: false ignores `seed`.")

    def draw_seed(self) -> None:
        if self.seed is None or not self.fix_seed:
            self.seed = secrets.randbits(53)  # survives a JSON reader that has only doubles
            self.fix_seed = False

    @property
    def has_drawn_seed(self) -> bool:
        return not self.fix_seed

    def draws(self, stream: int) -> Draws:
        return Draws(self.seed or 0, self.offset, stream)

    def as_used(self) -> dict[str, Any]:
        used = super().as_used()
        del used["fix_seed"]
        return used
