"""The log-probability of each token of a text, from only a few rows of logits at a time."""

import functools
from collections.abc import Callable

from opserve_kernels.ir.builder import AnyBuilder
from opserve_kernels.ir.formula.elementary import log, maximum
from opserve_kernels.ir.formula.expr import Expr, select
from opserve_kernels.ir.formula.special import exp_of_negative
from opserve_kernels.ir.gradients import recomputed
from opserve_kernels.ir.tensor import Tensor
from opserve_kernels.models.tokens import Tokens, running

HELD_LOGITS = 1 << 24
_ROW_UNIT = 48  # with fewer rows, a product would wait for its weights

Head = Callable[[Tensor], Tensor]  # from rows of hidden states to their logits


def _power(logit: Expr, peak: Expr) -> Expr:
    return exp_of_negative(logit - peak)


def normalisers(builder: AnyBuilder, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's peak, and the log of the sum of exp(logit - peak)."""
    peaks = builder.reduce("max", logits, [1])
    totals = builder.reduce("sum", builder.map(_power, logits, peaks), [1], is_wide=False)
    return peaks, builder.map(log, totals)


def _logprob(logit: Expr, peak: Expr, log_total: Expr) -> Expr:
    return (logit - peak) - log_total


def _logit_grad(
    logit: Expr, peak: Expr, log_total: Expr, token: Expr, target: Expr, upstream: Expr
) -> Expr:
    share = exp_of_negative(_logprob(logit, peak, log_total))
    pull = select(token.equals(target), 1 - share, -share)
    return select(upstream.equals(0), 0, pull * upstream)


def _of_targets(builder: AnyBuilder, head: Head, states: Tensor, targets: Tensor) -> Tensor:
    """`targets` and the result are [rows, 1]."""
    logits = head(states)
    (rows, size), both = logits.shape, normalisers(builder, logits)
    own = builder.gather(*(builder.reshape(x, (rows, x.shape[1], 1)) for x in (logits, targets)))
    out = builder.map(_logprob, builder.reshape(own, (rows, 1)), *both)

    def gradients(upstream: Tensor) -> list[Tensor]:
        return [builder.map(_logit_grad, logits, *both, builder.positions(size), targets, upstream)]

    return builder.with_gradients(out, [logits], gradients)


def _row_if_seen(row: Expr, mask: Expr) -> Expr:
    return select(mask.equals(0), row, -1)


def _row_before(row: Expr, position: Expr) -> Expr:
    return select(position.equals(0), -1, row - 1)


def _latest_seen(before: Expr, latest: Expr, mask: Expr) -> Expr:
    return select(mask.equals(0) & (before >= 0), latest, -1)


def _predictors(builder: AnyBuilder, tokens: Tokens) -> Tensor:
    """The row that predicts each token, as [1, tokens, 1]. It is -1 for a first one or padding."""
    column = (1, tokens.ids.size, 1)
    rows = builder.reshape(builder.positions(tokens.ids.size), column)
    before = builder.map(_row_before, rows, builder.reshape(tokens.positions, column))
    if tokens.mask is None:
        return before
    mask = builder.reshape(tokens.mask, column)
    seen = builder.reshape(builder.map(_row_if_seen, rows, mask), (tokens.batch, tokens.length, 1))
    latest = builder.reshape(running(builder, tokens, maximum, seen), column)
    return builder.map(_latest_seen, before, builder.gather(latest, before), mask)


def _if_predicted(logprob: Expr, predictor: Expr) -> Expr:
    return select(predictor < 0, 0, logprob)


def token_logprobs(
    builder: AnyBuilder, tokens: Tokens, hidden: Tensor, head: Head, vocab_size: int
) -> Tensor:
    """The gradient starts with the last part, whose logits are still held, and forms each other's
    again. So the first part is the short one."""
    (count, size), predictors = hidden.shape, _predictors(builder, tokens)
    states = builder.gather(builder.reshape(hidden, (1, count, size)), predictors)
    states = builder.reshape(states, (count, size))
    targets = builder.reshape(builder.convert(tokens.ids, "int64"), (count, 1))
    step = max(1, HELD_LOGITS // (vocab_size * _ROW_UNIT)) * _ROW_UNIT
    spans = [range(max(0, end - step), end) for end in range(count, 0, -step)][::-1] or [range(0)]
    parts = []
    for span in spans:
        own = [builder.slice(x, (span, range(x.shape[1]))) for x in (states, targets)]
        score = builder.as_now(functools.partial(_of_targets, builder, head, *own))
        parts.append(score() if span.stop == count else recomputed(builder, score))
    joined = builder.assemble(parts, [(span, range(1)) for span in spans], (count, 1))
    flat = (builder.reshape(x, (count,)) for x in (joined, predictors))
    return builder.map(_if_predicted, *flat)
