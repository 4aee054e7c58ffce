"""Tell a model's parameters from its other floats, by how its nodes use them.

A file does not say which of its tensors were learned. So only these count as parameters: a linear
layer's or a convolution's kernel and bias, an embedding table, and a norm's scale and shift. The
nodes are followed forwards, through nested ops too, with no shapes but those of the tensors held.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from opserve_kernels.ops.interior import Kind, Nested, Outline, Slot, nested_name

# In rising precedence. A float that is seen to be a "constant" stays one, whatever else it is.
Role = Literal["other", "bias", "parameter", "table", "constant", "mean", "variance"]
_ORDER: Sequence[Role] = ("other", "bias", "parameter", "table", "constant", "mean", "variance")
Key = tuple[str, str, str]  # the name of the op that holds a float, its home, and the float's name


@dataclass(eq=False)
class Held:
    slot: Slot
    role: Role = "other"
    is_used: bool = False  # a gradient can reach it
    is_kernel: bool = False  # which a tied table is too

    @property
    def is_vector(self) -> bool:
        """One number for each feature, and not one for each position too."""
        return sum(size != 1 for size in self.slot.spec.shape) <= 1


@dataclass(frozen=True, eq=False)
class _Value:
    parents: Sequence["_Value | Held"] = ()  # where its gradient goes
    is_data: bool = False  # it depends on the values of an input
    is_deep: bool = False  # it has been through a product
    made_of: Sequence[Held] = ()  # it is these, but for views and constant factors
    layer: Sequence[Held] = ()  # the kernel or table whose result it is, in the same sense
    stage: Literal["product", "root", "normalised", "scaled"] | None = None  # what just made it


_NOTHING, _DATA = _Value(), _Value(is_data=True)
_MOST_JOINED = 16  # tensors that one kernel is made of. This keeps the search linear in time.


def _mark(floats: Iterable[Held], role: Role) -> None:
    for held in floats:
        if held.slot.hint != "constant" or role in ("mean", "variance"):
            held.role = max(held.role, role, key=_ORDER.index)


class Roles:
    """The roles of the floats in one graph. `own` has the graph's own, and `held` all."""

    def __init__(self, outline: Outline, own: Mapping[str, Slot]) -> None:
        self.held: dict[Key, Held] = {}
        self.has_float16 = False
        self._leaves: dict[Key, _Value] = {}
        results = self._follow(outline, "", own, {})
        waiting: list[_Value | Held] = list(results.values())
        seen = set(waiting)
        while waiting:
            if isinstance(value := waiting.pop(), Held):
                value.is_used = True
            else:
                waiting += (new := set(value.parents) - seen)
                seen |= new

    def _leaf(self, owner: str, slot: Slot) -> _Value:
        if (key := (owner, slot.home, slot.name)) not in self._leaves:
            held = self.held[key] = Held(slot)
            self.has_float16 |= slot.spec.dtype == "float16"
            self._leaves[key] = _Value([held], made_of=[held] if slot.spec.shape else [])
        return self._leaves[key]

    def _follow(
        self, outline: Outline, owner: str, slots: Mapping[str, Slot], given: Mapping[str, _Value]
    ) -> dict[str, _Value]:
        values = dict(given)
        self.has_float16 |= outline.has_float16

        def read(name: str) -> _Value:
            if name in values:
                return values[name]
            if slot := slots.get(name):
                return given.get(slot.follows or "") or self._leaf(owner, slot)
            return _DATA if name and not owner else _NOTHING  # an input, or an op's constant

        for part in outline.parts:
            if isinstance(part, Nested):
                interior, name = part.op.stored.interior, part.op.name.partition("@")[0]
                assert interior.outline
                outer = ((port, nested_name(part.op.name, port)) for port in interior.slots)
                inputs = {port: given[value] for port, value in outer if value in given}
                inputs |= {port: read(value) for port, value in part.inputs.items()}
                results = self._follow(interior.outline(), name, interior.slots, inputs)
                values |= {v: results.get(port, _DATA) for port, v in part.outputs.items()}
            else:
                result = _result(part.kind, [read(name) for name in part.inputs])
                values |= dict.fromkeys(filter(None, part.outputs), result)
        return {output: read(name) for output, name in outline.outputs.items()}


def _result(kind: Kind, inputs: Sequence[_Value]) -> _Value:
    """Mark the floats that one node uses as a layer's, and describe what it makes."""
    x, y, *rest = *inputs, *[_NOTHING] * (5 - len(inputs))
    plain = _Value(inputs, any(i.is_data for i in inputs), any(i.is_deep for i in inputs))
    match kind:
        case "view":
            return replace(x, parents=[x])
        case "join" if not plain.is_data:
            return replace(plain, made_of=_joined(inputs), layer=x.layer)
        case "join":
            return replace(plain, layer=x.layer if x.layer == y.layer else ())
        case "product" | "convolution":
            product = _product(plain, x, y, is_convolution=kind == "convolution")
            return product if rest[0] is _NOTHING else _result("add", [product, rest[0]])
        case "gather" | "embedding":
            return _gather(plain, x, y, is_layer=kind == "embedding")
        case "norm":
            shift, mean, variance = rest
            _mark((*y.made_of, *shift.made_of), "parameter")
            _mark(mean.made_of, "mean")
            _mark(variance.made_of, "variance")
            stage: Literal["normalised", "scaled"] = "normalised" if y is _NOTHING else "scaled"
            return replace(plain, stage=stage) if shift is _NOTHING else plain
        case "low rank" if not plain.is_data:
            return replace(plain, made_of=_joined([y, rest[0]]))
        case "add":
            return _add(plain, inputs)
        case "multiply":
            return _multiply(plain, x, y)
        case "divide" if y.stage == "root":
            return replace(plain, stage="normalised" if x.is_data else "root")
        case "divide" if not y.is_data:
            return replace(_multiply(plain, x, replace(y, made_of=())), stage=None)
        case "root" if x.is_data:
            return replace(plain, stage="root")
        case "reciprocal" if x.stage == "root":
            return replace(plain, stage="root")
        case "angle":
            _mark((*x.made_of, *x.layer), "constant")
        case "rotation":
            _mark((*y.layer, *rest[0].layer), "constant")
        case "shape":
            return _Value()
        case "opaque":
            return replace(plain, parents=())
    return plain


def _joined(values: Iterable[_Value]) -> list[Held]:
    return [held for value in values for held in value.made_of][:_MOST_JOINED]


def _is_plausible(held: Held) -> bool:
    return held.slot.hint != "doubtful"


def _product(plain: _Value, x: _Value, y: _Value, *, is_convolution: bool) -> _Value:
    """A matrix on the right is a kernel. One on the left may mix positions, as a mask does, and a
    convolution's may be a fixed filter, so for those the file's hint counts."""
    kernel = y.made_of or (x.made_of if y.is_data else ())
    if is_convolution or not y.made_of:
        kernel = list(filter(_is_plausible, kernel))
    _mark(kernel, "parameter")
    for held in kernel:
        held.is_kernel = True
    made_of = () if plain.is_data else x.made_of  # it may be one factor of a kernel of low rank
    stage: Literal["product"] | None = "product" if kernel else None
    return replace(plain, is_deep=True, made_of=made_of, layer=kernel, stage=stage)


def _gather(plain: _Value, table: _Value, index: _Value, *, is_layer: bool) -> _Value:
    """A table that is read by position may be learned or fixed, and only its name can tell."""
    rows = [
        held
        for held in table.made_of
        if len(held.slot.spec.shape) == 2
        and (is_layer or held.slot.hint == "parameter" or (index.is_data and _is_plausible(held)))
    ]
    _mark(rows, "table")
    unnamed = [held for held in rows if held.slot.hint != "parameter" and not is_layer]
    return replace(plain, made_of=() if index.is_data else table.made_of, layer=unnamed)


def _add(plain: _Value, terms: Sequence[_Value]) -> _Value:
    if any(term.stage in ("product", "normalised", "scaled") for term in terms):
        added = _joined(term for term in terms if term.stage is None)
        # A layer that names its kernel "weight" would name its own bias "bias".
        kernels = (held for term in terms if term.stage == "product" for held in term.layer)
        if any(held.slot.hint == "parameter" for held in kernels):
            added = list(filter(_is_plausible, added))
        _mark((held for held in added if held.is_vector), "bias")
    return plain if plain.is_data else replace(plain, made_of=_joined(terms))


def _multiply(plain: _Value, x: _Value, y: _Value) -> _Value:
    for a, b in ((x, y), (y, x)):
        if a.stage == "root" and b.is_data:
            return replace(plain, stage="normalised")
        scales = [held for held in _arrays(b) if held.is_vector]
        if a.stage == "normalised" and scales:
            _mark(scales, "parameter")
            return replace(plain, stage="scaled")
        if a.is_deep and a.is_data:  # rows that multiply a layer's result are cosines or a mask
            _mark((held for held in b.layer if held.role == "table"), "constant")
    arrays = _arrays(x) + _arrays(y)
    if _arrays(x) and _arrays(y):  # of a kernel and its mask, only a name says which is learned
        arrays = [held for held in arrays if held.slot.hint == "parameter"][:_MOST_JOINED]
    layer = () if x.is_data and y.is_data else x.layer or y.layer
    return replace(plain, made_of=() if plain.is_data else arrays, layer=layer)


def _arrays(value: _Value) -> list[Held]:
    return [held for held in value.made_of if held.slot.spec.size > 1]
