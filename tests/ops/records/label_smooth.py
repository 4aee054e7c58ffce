from tests.ops.accuracy import WIDE, terms
from tests.ops.record import Record, Refusal, Sample, with_attrs


def label_smooth(dtype, /, label, prior_dist=None, *, epsilon=0.1):
    prior = 1 / WIDE(label.shape[-1]) if prior_dist is None else prior_dist.reshape(-1)
    return terms(dtype, (1 - WIDE(epsilon)) * label, epsilon * prior)


def label_smooth_grad(dtype, /, out_grad, *, epsilon=0.1):
    return terms(dtype, (1 - WIDE(epsilon)) * out_grad)


SAMPLES = [with_attrs(epsilon=epsilon) for epsilon in (0, 0.999, 1)]
REFUSALS = [Refusal("epsilon", {}, {"epsilon": epsilon}) for epsilon in (-0.1, 1.5)]
LABEL_SMOOTH = Record(
    label_smooth,
    least_rank=1,
    samples=[
        *SAMPLES,
        Sample({"label": (2, 3, 7), "prior_dist": (7,)}, {"epsilon": 0.3}),
        Sample({"label": (7,), "prior_dist": (1, 7)}),
        Sample({"label": (4, 0), "prior_dist": (0,)}),
    ],
    refusals=[
        *REFUSALS,
        Refusal("label", {"label": ()}),
        *(Refusal("prior_dist", {"prior_dist": s}) for s in ((4,), (1,), (), (5, 1), (3, 5))),
    ],
)
LABEL_SMOOTH_GRAD = Record(label_smooth_grad, ["label_grad"], {}, SAMPLES, REFUSALS)
