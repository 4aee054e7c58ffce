"""Record attention over sequences whose lengths are data, with its gradient."""

import operator

from opserve_kernels.errors import OpError
from opserve_kernels.ir.attending import Attention, Backward, Gives, share_of
from opserve_kernels.ir.builder import AnyBuilder
from opserve_kernels.ir.steps import Attend
from opserve_kernels.ir.tensor import Tensor


def _record(
    builder: AnyBuilder, attention: Attention, gives: Gives, backward: Backward | None = None
) -> Tensor:
    query, key, value = attention[:3]
    shape = {
        "out": (*query.shape[:3], value.shape[3]),
        "normaliser": (*query.shape[:3], 2),
        "query_grad": query.shape,
        "key_grad": key.shape,
        "value_grad": value.shape,
        "bias_grad": (*query.shape[:3], attention.bias.shape[1] if attention.bias else 0),
    }[gives]
    reads = (*attention.tensors, *(backward or ()))
    if not all(tensor.size for tensor in reads):
        return builder.fill(0, query.dtype, shape)
    return builder.add(
        Attend(builder.tensor(query.dtype, shape), reads, gives, attention, backward)
    )


def attend(builder: AnyBuilder, attention: Attention) -> Tensor:
    """The result is in the query's dtype. Heads have from 1 to `MAX_HEAD_SIZE` elements.

    Each gradient is a step of its own that computes the scores again. So no step adds to another's
    rows, and all take memory that is linear in the length.
    """
    _, _, longest, pages, page_rows = attention.sequences
    # Back ends clamp the values of offsets and pages, but rely on these shapes.
    assert not pages or longest <= pages.shape[1] * page_rows
    assert not pages or attention.key.shape[1] % page_rows == 0
    assert not attention.mask or longest <= attention.mask.shape[3]
    out, bias = _record(builder, attention, "out"), attention.bias

    def gradients(upstream: Tensor) -> list[Tensor]:
        if attention.sequences.pages:
            raise OpError("attention over pages has no gradient")
        upstream, by_row = builder.convert(upstream, out.dtype), out.shape[:3]
        both, spans = _record(builder, attention, "normaliser"), tuple(map(range, by_row))
        peak, total = (builder.slice(both, (*spans, range(n, n + 1))) for n in range(2))
        overlap = builder.reduce("sum", builder.map(operator.mul, upstream, out), [3])
        columns = peak, builder.map(share_of, total), builder.convert(overlap, out.dtype)
        backward = Backward(upstream, *(builder.reshape(column, by_row) for column in columns))
        names: tuple[Gives, ...] = ("query_grad", "key_grad", "value_grad")
        found = [_record(builder, attention, name, backward) for name in names]
        if bias:
            by_query = _record(builder, attention, "bias_grad", backward)
            found.append(builder.sum_to(by_query, bias.shape))
        return found

    return builder.with_gradients(out, [*attention[:3], *filter(None, [bias])], gradients)
