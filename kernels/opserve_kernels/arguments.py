"""Named values from a caller, validated by pydantic, with errors of one clear line."""

from collections.abc import Iterable, Mapping
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from opserve_kernels.errors import OpError, quote, unknown_name

MAX_SPELLINGS = 4  # of one name's value, since each is validated


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    kind: ClassVar[str] = "field"
    legacy_names: ClassVar[Mapping[str, str]] = {}
    # The most items or characters in one value. pydantic would build an error for each item.
    max_value_length: ClassVar[int] = 1024

    @classmethod
    def parse(cls, given: Iterable[tuple[str, object]]) -> Self:
        """Validate (name, value) pairs. A name may recur only if both values mean the same."""
        values: dict[str, object] = {}
        repeats: dict[str, list[object]] = {}
        known = cls.__pydantic_fields__
        for spelling, value in given:
            name = cls.legacy_names.get(spelling, spelling)
            if name not in known:
                raise OpError(unknown_name(cls.kind, str(name), known))
            if isinstance(value, str | list | tuple | dict) and len(value) > cls.max_value_length:
                raise OpError(
                    f"{name}: expected a length of at most {cls.max_value_length}, got {len(value)}"
                )
            if values.setdefault(name, value) is not value:
                _add_spelling(name, value, repeats.setdefault(name, []))
        attrs = cls._validate(values)
        for turn in range(max(map(len, repeats.values())) if repeats else 0):
            others = {name: more[turn] for name, more in repeats.items() if turn < len(more)}
            again = cls._validate({**values, **others})
            for name, value in others.items():
                if getattr(again, name) != getattr(attrs, name):
                    both = f"{quote(values[name])} and {quote(value)}"
                    raise OpError(f"{name}: expected one value, got {both}")
        return attrs

    @classmethod
    def _validate(cls, values: dict[str, object]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as invalid:
            raise OpError(_explain(invalid, cls.kind)) from None


def _add_spelling(name: str, value: object, repeats: list[object]) -> None:
    if isinstance(value, str) and value in repeats:
        return
    repeats.append(value)
    if len(repeats) >= MAX_SPELLINGS:
        raise OpError(f"{name}: expected one value, got more than {MAX_SPELLINGS}")


def _explain(invalid: ValidationError, kind: str) -> str:
    """One line for a failed validation: the argument, what was expected and what came."""
    error = invalid.errors(include_url=False)[0]
    message = error["msg"].removeprefix("Value error, ")
    if not error["loc"]:
        return message
    name = str(error["loc"][0])
    if error["type"] == "missing":
        return f"{name}: this {kind} is required, and was not given"
    for opening in ("Input should be ", "Input should have ", "String should "):
        message = message.replace(opening, "expected ")
    if error["type"] == "too_long":
        most = error["ctx"]["max_length"]
        return f"{name}: expected at most {most} items, got {len(error['input'])}"
    return f"{name}: {message}, got {quote(error['input'])}"
