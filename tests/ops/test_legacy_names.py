import pytest

from opserve_client import InvalidRequestError
from opserve_kernels import OpError
from tests.ops.accuracy import assert_same_bits
from tests.ops.records import RECORDS
from tests.ops.routes import everywhere

LEGACY = {
    "x": "X",
    "label": "X",
    "y": "Y",
    "mask": "Mask",
    "noise": "Noise",
    "prior_dist": "PriorDist",
    "out": "Out",
    "out_grad": "Out@GRAD",
    "x_grad": "X@GRAD",
    "label_grad": "X@GRAD",
    "y_grad": "Y@GRAD",
}
FORWARD = ["gelu", "dropout", "rrelu", "label_smooth", "mul"]


def renamed(tensors):
    return {LEGACY[name]: tensor for name, tensor in tensors.items()}


@everywhere
@pytest.mark.parametrize("op", FORWARD + [f"{op}_grad" for op in FORWARD])
def test_tensors_go_in_and_come_back_under_legacy_names(run, op):
    record = RECORDS[op]
    prior = {"prior_dist": (5,)} if op == "label_smooth" else {}
    inputs = record.inputs("float32", record.shapes_for() | prior)
    expected = renamed(run(op, inputs, record.attrs))
    assert_same_bits(run(op, renamed(inputs), record.attrs, outputs=list(expected)), expected)


@everywhere
def test_x_stands_for_label(run):
    assert run("label_smooth", {"x": [0, 1]}, {"epsilon": 0.5})["out"].tolist() == [0.25, 0.75]


def test_a_reply_has_the_modern_attribute_names(ops):
    legacy = {"dropout_prob": 0.25, "dropout_implementation": "downgrade_in_infer"}
    reply = ops.call("dropout", {"X": [4]}, {**legacy, "fix_seed": True, "seed": 3})
    modern = {"p": 0.25, "mode": "downscale_in_infer", "seed": 3}
    assert reply.attrs == {**modern, "is_test": False, "offset": 0, "axis": None}


@everywhere
@pytest.mark.parametrize(
    ("inputs", "attrs", "message"),
    [
        ({"x": [1], "X": [1]}, {}, "x: expected one tensor"),
        ({"x": [1]}, {"p": 0.1, "dropout_prob": 0.2}, "p: expected one value, got 0.1 and 0.2"),
    ],
)
def test_both_spellings_at_once_are_refused(run, inputs, attrs, message):
    with pytest.raises((OpError, InvalidRequestError), match=message):
        run("dropout", inputs, attrs)
