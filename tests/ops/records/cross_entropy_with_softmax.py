import numpy as np

from tests.ops.accuracy import Near, chained, summed, within
from tests.ops.record import Record, Refusal, Sample
from tests.ops.records import softmax as softmaxes


def forward(dtype, /, input, label):
    logs = softmaxes.log_softmax(dtype, input)
    loss = summed(np.where(label == 0, 0, -label * logs.value), (-1,), keepdims=True)
    error = loss.error + np.where(label == 0, 0, abs(label) * logs.error).sum(-1, keepdims=True)
    return softmaxes.softmax(dtype, input), Near(loss.value, error)


def backward(dtype, /, label, softmax, loss_grad):
    mass = summed(label, (-1,), keepdims=True)
    softmax = np.where(mass.value == 0, 0, softmax)
    size = abs(loss_grad) * np.maximum(abs(softmax * mass.value), abs(label))
    true = within(dtype, chained(loss_grad, softmax * mass.value - label), size, 3)
    return Near(true.value, true.error + abs(loss_grad * softmax) * mass.error)


def _grad_shapes(shape):
    return {"label": shape, "softmax": shape, "loss_grad": (*shape[:-1], 1)}


LABELS = {"label": lambda draws: np.maximum(np.tanh(draws), 0)}  # they do not sum to 1
CROSS_ENTROPY_WITH_SOFTMAX = Record(
    forward,
    ["softmax", "loss"],
    samples=[Sample({"input": shape, "label": shape}) for shape in ((2, 3, 7), (4, 1))],
    refusals=[Refusal("label", {"label": (3, 1)}), Refusal("input", {"input": (), "label": ()})],
    values=LABELS,
    least_rank=1,
    elementwise=False,
)
CROSS_ENTROPY_WITH_SOFTMAX_GRAD = Record(
    backward,
    ["input_grad"],
    shapes=_grad_shapes,
    samples=[Sample(_grad_shapes((2, 3, 7)))],
    refusals=[Refusal("loss_grad", {"loss_grad": (3,)}), Refusal("softmax", {"softmax": (5,)})],
    values={**LABELS, "softmax": lambda draws: abs(np.tanh(draws)), "loss_grad": np.tanh},
    least_rank=1,
    elementwise=False,
)
