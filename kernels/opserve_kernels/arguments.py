"""Named values from a caller, validated by pydantic, with errors of one clear line."""

from collections.abc import Iterable, Mapping
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from opserve_kernels.errors import OpError, quote, unknown_name


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    kind: ClassVar[str] = "field"
    legacy_names: ClassVar[Mapping[str, str]] = {}

    @classmethod
    def parse(cls, given: Iterable[tuple[str, object]]) -> Self:
        """Validate (name, value) pairs. A name may come twice only if both values mean the same."""
        values: dict[str, object] = {}
        repeats = []
        for spelling, value in given:
            name = cls.legacy_names.get(spelling, spelling)
            if values.setdefault(name, value) is not value:
                repeats.append((name, value))
        attrs = cls._validate(values)
        for name, value in repeats:
            if getattr(cls._validate({**values, name: value}), name) != getattr(attrs, name):
                both = f"{quote(values[name])} and {quote(value)}"
                raise OpError(f"{name}: expected one value, got {both}")
        return attrs

    @classmethod
    def _validate(cls, values: dict[str, object]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as invalid:
            raise OpError(explain(invalid, cls, cls.kind)) from None


def explain(invalid: ValidationError, model: type[BaseModel], kind: str) -> str:
    """One line for a failed validation: the argument, what was expected and what came."""
    errors = invalid.errors(include_url=False)
    # A misspelt name also leaves a required one missing, and is the better thing to report.
    error = next((e for e in errors if e["type"] == "extra_forbidden"), errors[0])
    message = error["msg"].removeprefix("Value error, ")
    if not error["loc"]:
        return message
    name = str(error["loc"][0])
    if error["type"] == "extra_forbidden":
        return unknown_name(kind, name, model.model_fields)
    if error["type"] == "missing":
        return f"{name}: this {kind} is required, and was not given"
    for opening in ("Input should be ", "Input should have ", "String should "):
        message = message.replace(opening, "expected ")
    return f"{name}: {message}, got {quote(error['input'])}"
