"""The base of every op's attributes, and the field types that several ops share."""

import copy
import functools
import hashlib
import secrets
from collections.abc import Hashable
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_core import PydanticCustomError

from opserve_kernels.arguments import Arguments
from opserve_kernels.dtypes import EVERY_DTYPE, FLOATS, MAX_RANK, SHORT_NAMES
from opserve_kernels.ir.formula.philox import Draws


def _not_boolean(value: object) -> object:
    if isinstance(value, bool | np.bool_):
        raise PydanticCustomError("number_type", "Input should be a number")
    return int(value) if isinstance(value, np.integer) else value  # pydantic would lose digits


def _within_64_bits(value: int) -> int:
    """Refuse an integer past 64 bits, which could not be written in the reply's JSON."""
    if not -(2**63) <= value < 2**64:
        raise PydanticCustomError("int_range", "Input should be an integer of at most 64 bits")
    return value


def _axes_from_text(value: object) -> object:
    if isinstance(value, str) and ("," in value or value.startswith("[")):
        return [part for part in value.strip("[]").split(",") if part.strip()]
    return _not_boolean(value)


def _list_from_text(value: object) -> object:
    """One number stands for a list of one."""
    value = _axes_from_text(value)
    if isinstance(value, np.ndarray):
        return value.tolist()
    return [value] if isinstance(value, int | float | str) else value


def _full_dtype_name(value: object) -> object:
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, type) and issubclass(value, np.generic):
        return value.__name__
    return SHORT_NAMES.get(value.lower(), value.lower()) if isinstance(value, str) else value


# Marks an attribute that reaches kernels as an argument, so that changing it needs no new plan. An
# op reads such an attribute only through `builder.scalar` or `builder.draws`.
AT_RUN_TIME = object()

NOT_BOOLEAN = BeforeValidator(_not_boolean)
Real = Annotated[float, NOT_BOOLEAN, AT_RUN_TIME]
OptionalReal = Annotated[float | None, NOT_BOOLEAN, AT_RUN_TIME]
Fraction = Annotated[float, Field(ge=0, le=1), NOT_BOOLEAN, AT_RUN_TIME]
NonNegative = Annotated[float, Field(ge=0), NOT_BOOLEAN, AT_RUN_TIME]
Integer = Annotated[int, NOT_BOOLEAN, AfterValidator(_within_64_bits)]
Integers = Annotated[
    tuple[Integer, ...], Field(max_length=MAX_RANK), BeforeValidator(_list_from_text)
]
OneOrMore = Annotated[Integer | tuple[Integer, ...], BeforeValidator(_axes_from_text)]
Axes = Annotated[Integer | tuple[Integer, ...] | None, BeforeValidator(_axes_from_text)]
if TYPE_CHECKING:
    FloatDtype = str
    Dtype = str
else:
    FloatDtype = Annotated[Literal[FLOATS], BeforeValidator(_full_dtype_name)]
    Dtype = Annotated[Literal[EVERY_DTYPE], BeforeValidator(_full_dtype_name)]
Seed = Annotated[int, Field(ge=0, lt=2**64), NOT_BOOLEAN]


@functools.cache
def _fixed_names(model: type["Attrs"]) -> tuple[str, ...]:
    return tuple(n for n, field in model.model_fields.items() if AT_RUN_TIME not in field.metadata)


class Attrs(Arguments):
    kind: ClassVar[str] = "attribute"

    @property
    def has_drawn_seed(self) -> bool:
        """Whether the seed was chosen at random, so the same request would get another."""
        return False

    def structure(self) -> Hashable:
        """The values that decide which steps an op lowers to."""
        values = vars(self)
        return tuple([values[name] for name in _fixed_names(type(self))])

    def fixed_part(self) -> Self:
        """A copy for an op to lower with. It lacks the attributes that are read at run time, so
        that an op which would freeze one into its steps fails at once."""
        fixed = _fixed_names(type(self))
        if len(fixed) == len(vars(self)):
            return self
        part = copy.copy(self)
        for name in vars(self).keys() - fixed:
            del vars(part)[name]
        return part

    def as_used(self) -> dict[str, Any]:
        """Every attribute's value, from which the same call can be made again."""
        return dict(vars(self))


class _DrawnSeed(int):
    """A seed that the caller did not give."""


class RandomAttrs(Attrs):
    seed: Annotated[Seed | None, AT_RUN_TIME] = Field(
        None, description="The random key. Left out, one is drawn."
    )
    offset: Annotated[int, Field(ge=0, lt=2**32), NOT_BOOLEAN, AT_RUN_TIME] = Field(
        0, description="Selects an independent stream under the same seed, such as a step number."
    )
    fix_seed: Annotated[bool, AT_RUN_TIME] = Field(
        True, description="Paddle's legacy switch: false ignores `seed`."
    )

    @property
    def lacks_seed(self) -> bool:
        return self.seed is None or not self.fix_seed

    def with_drawn_seed(self) -> Self:
        drawn = copy.copy(self)
        # 53 bits survive a JSON reader that has only doubles.
        vars(drawn)["seed"] = _DrawnSeed(secrets.randbits(53))
        return drawn

    @property
    def has_drawn_seed(self) -> bool:
        return isinstance(self.seed, _DrawnSeed)

    def for_node(self, number: int) -> Self:
        """A copy for one random node of a model, with a seed of its own.

        The seed is hashed, so that nodes also get distinct seeds when one model is nested in
        another.
        """
        digest = hashlib.blake2b(f"{self.seed or 0} {number}".encode(), digest_size=8).digest()
        own = copy.copy(self)
        vars(own).update(seed=int.from_bytes(digest, "little"))
        return own

    def draws(self, stream: int) -> Draws:
        return Draws(self.seed or 0, self.offset, stream)

    def as_used(self) -> dict[str, Any]:
        used = super().as_used() | {"seed": None if self.seed is None else int(self.seed)}
        del used["fix_seed"]
        return used


class ModelAttrs(RandomAttrs):
    """The attributes of a model that has random nodes, or batch norms in training mode."""

    is_test: bool = Field(False, description="Inference: drop nothing, and use running statistics.")
