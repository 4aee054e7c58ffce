"""Fields, attributes and input bindings given in the query string."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from opserve.http.exchange import Exchange
from opserve.problems import invalid
from opserve.schema.envelopes import OpFields
from opserve_client.wire.message import Ref, Tensor, check_tensor_count, label
from opserve_kernels.errors import quote
from opserve_kernels.ops.record import Op

_BINDING, _REF = "inputs.", "ref:"


def given_fields(fields: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The fields that are not null. Many JSON writers send null for an absent field."""
    for name in ("outputs", "keep"):  # before each entry is validated
        named = fields.get(name)
        if isinstance(named, str | list | dict):
            check_tensor_count(name, named.count(",") if isinstance(named, str) else len(named))
    return [(name, value) for name, value in fields.items() if value is not None]


def refuse_loose_inputs(fields: Mapping[str, Any], inputs: Container[str]) -> None:
    """An input among the fields would be called unknown, with no word of where it belongs."""
    for name, _ in given_fields(fields):
        if name in inputs and name not in OpFields.model_fields:
            raise invalid(f"{name}: expected this input inside the object `inputs`")


class Query(NamedTuple):
    pairs: list[tuple[str, str]]
    bindings: dict[str, str]  # an input, to a column's name or to "ref:" and a workspace tensor's

    @classmethod
    def of(cls, exchange: Exchange) -> "Query":
        query = cls([], {})
        for name, value in exchange.query():
            if not name.startswith(_BINDING):
                query.pairs.append((name, value))
            elif (first := query.bindings.setdefault(name.removeprefix(_BINDING), value)) != value:
                both = f"{quote(first)} and {quote(value)}"
                raise invalid(f"{label(name)}: expected one value, got {both}")
        return query

    def unbound_inputs(self, op: Op) -> list[str]:
        """The required inputs that have no binding. Each reads the column of its own name."""
        if not self.bindings:
            return []
        bound = {op.input_name(spelling) for spelling in self.bindings}
        return [name for name, spec in op.inputs.items() if name not in bound and not spec.optional]

    def columns(self, unbound: Sequence[str] = ()) -> set[str] | None:
        """The columns to read, or None for all."""
        return {*self.bindings.values(), *unbound} if self.bindings else None

    def bind(self, sent: Mapping[str, Tensor], unbound: Sequence[str] = ()) -> Mapping[str, Tensor]:
        if not self.bindings:
            return sent
        bound = {name: sent[name] for name in unbound if name in sent}
        for name, source in self.bindings.items():
            if source.startswith(_REF):
                bound[name] = Ref(source.removeprefix(_REF))
            elif source in sent:
                bound[name] = sent[source]
            else:
                raise invalid(
                    f"{label(name)}: expected the name of a column that was sent, or ref:NAME, "
                    f"got {quote(source)}"
                )
        return bound
