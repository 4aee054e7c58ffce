import operator
from typing import Annotated

import numpy as np
from pydantic import Field

from opserve_kernels.dtypes import INDICES, HostArray, working_dtype
from opserve_kernels.errors import OpError
from opserve_kernels.ir.attend import attend
from opserve_kernels.ir.attending import ANY_DISTANCE, MAX_HEAD_SIZE, Attention, Dropout, Sequences
from opserve_kernels.ir.builder import AnyBuilder, Builder
from opserve_kernels.ir.formula.expr import Expr, select
from opserve_kernels.ir.tensor import Tensor
from opserve_kernels.ops import attention, dropout
from opserve_kernels.ops.attrs import NOT_BOOLEAN
from opserve_kernels.ops.bounds import Bound, Case
from opserve_kernels.ops.record import op
from opserve_kernels.ops.shapes import expect_axes, expect_shape

Count = Annotated[int | None, Field(ge=1, le=ANY_DISTANCE), NOT_BOOLEAN]


class PackedAttentionAttrs(attention.AttentionAttrs):
    window: Count = Field(None, description="A query sees only keys that are nearer than this.")
    max_length: Count = Field(None, description="The most keys in a sequence. It bounds the work.")
    page_size: Count = Field(None, description="The rows of a page. It is needed with `pages`.")


def _as_mask(case: Case) -> tuple[HostArray, HostArray]:
    """The call's mask as `attention` takes it, and each pair's place in the bias."""
    given, attrs = case.inputs, case.attrs
    (tokens, heads, _), starts = given["query"].shape, given.get("key_offsets", given["offsets"])
    bias, window = given.get("bias", np.zeros((heads, 1))), attrs["window"] or ANY_DISTANCE
    mask = np.full((heads, tokens, len(given["key"])), -np.inf)
    slots, reach = np.zeros(mask.shape[1:], int), bias.shape[1] // 2
    for number, length in enumerate(np.diff(starts)):
        first, end = given["offsets"][number : number + 2]
        rows, places = np.arange(first, end)[:, np.newaxis], np.arange(length)
        distance, keys = places - (rows - end + length), starts[number] + places
        if "pages" in given:
            page, within = np.divmod(places, attrs["page_size"])
            keys = given["pages"][number, page] * attrs["page_size"] + within
        slots[rows, keys] = own = distance.clip(-reach, reach) + reach
        is_seen = (-window < distance) & (distance < (1 if attrs["is_causal"] else window))
        offsets = np.where(is_seen, bias[:, own], -np.inf)
        for key, offset in zip(keys, offsets.transpose(2, 0, 1), strict=True):  # a page may repeat
            mask[:, first:end, key] = np.logaddexp(mask[:, first:end, key], offset)
    return mask, slots


def _bound(case: Case) -> Bound:
    """That of `attention` over all the rows, with a mask. It serves for the gradients too."""
    (mask, slots), is_bias = _as_mask(case), case.output == "bias_grad"
    names = case.inputs.keys() & {"query", "key", "value", "out_grad"}
    inputs = {name: case.inputs[name][np.newaxis] for name in names} | {"mask": mask}
    attrs = {name: case.attrs[name] for name in ("scale", "p", "is_test")}
    dense = case._replace(inputs=inputs, attrs=attrs, truth=case.truth[np.newaxis])
    if is_bias:
        dense = dense._replace(output="mask_grad", truth=np.zeros(mask.shape))
    bound = (attention.bound if case.output == "out" else attention.gradient_bound)(dense)

    def packed(array: HostArray | float) -> HostArray:
        if not is_bias:
            return np.reshape(array, case.truth.shape)
        by_head, count = np.reshape(array, (len(mask), slots.size)), case.truth.shape[1]
        return np.reshape([np.bincount(slots.ravel(), a, count) for a in by_head], case.truth.shape)

    promised, intermediates = packed(bound.promised), packed(bound.intermediates)
    return bound._replace(promised=promised, intermediates=intermediates)


def _check_heads(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> None:
    for name, tensor in {"query": query, "key": key, "value": value}.items():
        expect_axes(name, tensor, "tokens", "heads", "size")
        if not 0 < (size := tensor.shape[2]) <= MAX_HEAD_SIZE:
            raise OpError(f"{name}: expected a head size from 1 to {MAX_HEAD_SIZE}, got {size}")
    attention.check_groups(query, key)
    expect_shape("key", key, (*key.shape[:2], query.shape[2]))
    expect_shape("value", value, (*key.shape[:2], value.shape[2]))
    if query.dtype not in (key.dtype, working_dtype(key.dtype)):
        raise OpError(f"key: expected the dtype of query, {query.dtype}, got {key.dtype}")
    if value.dtype != key.dtype:
        raise OpError(f"value: expected the dtype of key, {key.dtype}, got {value.dtype}")
    if bias and bias.dtype != query.dtype:
        raise OpError(f"bias: expected the dtype of query, {query.dtype}, got {bias.dtype}")
    if bias and (bias.shape[:-1] != query.shape[1:2] or bias.shape[1] % 2 == 0):
        expected = f"the shape [{query.shape[1]}, an odd number of distances]"
        raise OpError(f"bias: expected {expected}, got {list(bias.shape)}")


def _sequences(
    builder: AnyBuilder,
    attrs: PackedAttentionAttrs,
    rows: int,
    offsets: Tensor,
    key_offsets: Tensor,
    pages: Tensor | None,
) -> Sequences:
    if offsets.rank != 1 or not offsets.size:
        raise OpError(f"offsets: expected the axes [sequences + 1], got {list(offsets.shape)}")
    expect_shape("key_offsets", key_offsets, offsets.shape)
    room, size = rows, attrs.page_size or 0
    if bool(size) != bool(pages) or (size and rows % size):
        expected = f"a divisor of key's {rows} rows" if pages else "none without pages"
        raise OpError(f"page_size: expected {expected}, got {size or 'none'}")
    if pages:
        expect_axes("pages", pages, "sequences", "pages")
        expect_shape("pages", pages, (offsets.size - 1, pages.shape[1]))
        room, pages = pages.shape[1] * size, builder.convert(pages, "int64")
    starts, key_starts = (builder.convert(x, "int64") for x in (offsets, key_offsets))
    return Sequences(starts, key_starts, min(room, attrs.max_length or room), pages, size)


def _lengths(builder: AnyBuilder, starts: Tensor) -> Tensor:
    ends, firsts = (builder.slice(starts, (range(n, n + starts.size - 1),)) for n in (1, 0))
    return builder.map(operator.sub, ends, firsts)


def _if_used(page: Expr, place: Expr, size: Expr, length: Expr) -> Expr:
    return select(place * size < length, page, 0)


def _check_values(builder: AnyBuilder, given: Attention, name: str, out: Tensor) -> None:
    """`name` is the input that has the keys' offsets."""
    starts, key_starts, longest, pages, size = given.sequences
    tokens, rows, check = given.query.shape[1], given.key.shape[1], builder.check_indices
    lengths = _lengths(builder, key_starts)
    check("offsets", starts, range(tokens + 1), out, what="rows")
    if name != "offsets":
        check("offsets", _lengths(builder, starts), range(tokens + 1), out, what="lengths")
        check(name, key_starts, range((ANY_DISTANCE if pages else rows) + 1), out, what="rows")
    check(name, lengths, range(longest + 1), out, what="lengths")
    if pages:
        places, column = builder.positions(pages.shape[1]), (lengths.size, 1)
        used = places, builder.number(size), builder.reshape(lengths, column)
        check("pages", builder.map(_if_used, pages, *used), range(rows // size), out)


@op(
    "out",
    dtypes=dict.fromkeys(["offsets", "key_offsets", "pages"], INDICES),
    mixes_dtypes=True,
    example={
        "query": [[[1, 0]], [[0, 1]], [[1, 1]]],
        "key": [[[1, 0]], [[0, 1]], [[1, 1]]],
        "value": [[[1, 2]], [[3, 4]], [[5, 6]]],
        "offsets": [0, 2, 3],
        "bias": [[-1, 0, -1]],
    },
    bound=_bound,
    gradient_bound=_bound,
)
def packed_attention(
    builder: Builder[PackedAttentionAttrs],
    attrs: PackedAttentionAttrs,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    key_offsets: Tensor | None = None,
    pages: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Attention within each of several sequences, which lie end to end with no padding.

    The tensors are [tokens, heads, size], with a size of at most 256. Key and value may have fewer
    heads, dividing query's, and may be 16-bit beside a float32 query. Sequence s has the rows from
    `offsets[s]` to just before `offsets[s + 1]`, and any other row gives zeros. `key_offsets`
    divides the keys in another way, and a sequence's last query is then aligned with its last key.
    With `pages`, [sequences, any], the offsets only count the keys: key j is row j mod `page_size`
    of page `pages[s, j div page_size]`, and there is no gradient. `bias` is [heads, 2·reach + 1].
    It is added by the key's position less the query's, and its ends serve beyond the reach.
    """
    _check_heads(query, key, value, bias)
    if not (key_offsets or pages):
        expect_shape("key", key, (query.shape[0], *key.shape[1:]))
    sequences = _sequences(builder, attrs, key.shape[0], offsets, key_offsets or offsets, pages)
    working, reach = working_dtype(query.dtype), (attrs.window or ANY_DISTANCE) - 1
    q, k, v = (builder.reshape(x, (1, *x.shape)) for x in (query, key, value))
    upscale = builder.scalar(lambda a: dropout.upscale(a.p), working)
    given = Attention(
        *(builder.convert(q, working), k, v, sequences, attention.scale_for(builder, q)),
        before=reach,
        after=0 if attrs.is_causal else reach,
        bias=bias and builder.convert(bias, working),
        dropout=Dropout(*dropout.draws_for(builder), upscale) if attrs.drops else None,
    )
    out = attend(builder, given)
    _check_values(builder, given, "key_offsets" if key_offsets else "offsets", out)
    return builder.reshape(builder.convert(out, query.dtype), out.shape[1:])
