import numpy as np

from tests.ops.accuracy import WIDE, Near, terms, within
from tests.ops.record import Record, Refusal, Sample, indices, with_attrs

DEFAULTS = {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8, "weight_decay": 0.01}


def adamw(
    dtype,
    /,
    param,
    grad,
    moment1,
    moment2,
    rate_factor=None,
    steps_before=None,
    *,
    learning_rate,
    step,
    **attrs,
):
    is_scheduled = rate_factor is not None or steps_before is not None
    learning_rate = learning_rate * (1 if rate_factor is None else rate_factor)
    step = step + (0 if steps_before is None else steps_before)
    beta1, beta2, epsilon, decay = map(WIDE, {**DEFAULTS, **attrs}.values())
    first = (beta1 * moment1, (1 - beta1) * grad)
    second = terms(dtype, beta2 * moment2, (1 - beta2) * grad * grad)
    divisor = (1 - beta1**step) * (np.sqrt(second.value / (1 - beta2**step)) + epsilon)
    decayed = (1 - learning_rate * decay) * param
    param_out = terms(dtype, decayed, -learning_rate * sum(first) / divisor)
    # In float64 the step inherits both moments' roundings, and adds a root's and a quotient's.
    more = (10 if is_scheduled else 4) if dtype == "float64" else 0
    inherited = within(dtype, 0, sum(map(abs, first)), more).error * abs(learning_rate) / divisor
    return Near(param_out.value, param_out.error + inherited), terms(dtype, *first), second


def scheduled(*scalars, **attrs):
    tensors = dict.fromkeys(("param", "grad", "moment1", "moment2"), (3, 5))
    return Sample(tensors | dict.fromkeys(scalars, ()), attrs)


ADAMW = Record(
    adamw,
    ["param_out", "moment1_out", "moment2_out"],
    attrs={"learning_rate": 1e-3, "step": 1},
    samples=[
        with_attrs(step=7, learning_rate=0.3, beta1=0.5, beta2=0.9, epsilon=0.1, weight_decay=0.2),
        with_attrs(step=10**6, weight_decay=0),
        with_attrs(step=2, beta1=0, beta2=0),
        scheduled("rate_factor", "steps_before", learning_rate=0.3, epsilon=0.1, step=3),
        scheduled("rate_factor", learning_rate=0.3, beta2=1 - 2**-9),
        scheduled("steps_before", beta1=0, beta2=0),
        scheduled("steps_before", step=10**6),
    ],
    refusals=[
        *(Refusal(name, {name: (5,)}) for name in ("grad", "moment1", "moment2")),
        *(Refusal(name, {name: (1,)}) for name in ("rate_factor", "steps_before")),
        *(Refusal("step", {}, {"step": step}) for step in (0, 1.5)),
        *(Refusal(name, {}, {name: 1}) for name in ("beta1", "beta2")),
        *(Refusal(name, {}, {name: -1}) for name in ("epsilon", "weight_decay")),
    ],
    values={"moment2": abs, "steps_before": indices(1, 9)},
    dtypes=["float32", "float64"],
)
