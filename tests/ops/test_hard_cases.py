"""Calls that implementations commonly get wrong, as plain JSON over HTTP."""

import numpy as np
import pytest

INF, NAN = "Infinity", "NaN"
TANH = {"approximate": True}


def typed(data, dtype="float32", **shape):
    return {"dtype": dtype, "data": data, **shape}


# The op, its inputs and attributes, the outputs, and their relative tolerance.
ANSWERS = {
    "gelu has limits": ("gelu", {"x": [f"-{INF}", INF, NAN]}, {}, {"out": [0, INF, NAN]}, 0),
    "the normal tail survives": (
        "gelu",
        {"x": [-5.5, -7, -11]},
        {},
        {"out": [-1.04442593562382e-07, -8.95868780720085e-12, -2.10172553194854e-27]},
        5e-5,
    ),
    "the tanh tail survives": (
        "gelu",
        {"x": [-5.25, -7]},
        TANH,
        {"out": [-3.95846382149583e-08, -2.31544226207255e-15]},
        5e-5,
    ),
    "x cubed is past float16": (
        "gelu_grad",
        {"x": typed([300, -300], "float16"), "out_grad": [1, 1]},
        TANH,
        {"x_grad": [1, 0]},
        0,
    ),
    "the slope at 0 is half": ("gelu_grad", {"x": [0], "out_grad": [2]}, {}, {"x_grad": [1]}, 2e-6),
    "p of 1 drops all": ("dropout", {"x": [3, INF]}, {"p": 1}, {"out": [0, 0], "mask": [0, 0]}, 0),
    "infinity drops to 0": (
        "dropout",
        {"x": [3, INF]},
        {"p": 0.5, "seed": 42},
        {"out": [6, 0], "mask": [1, 0]},
        0,
    ),
    "a masked overflow is NaN": (
        "dropout_grad",
        {"mask": [0, 1], "out_grad": [INF, 3]},
        {"p": 0.25},
        {"x_grad": [NAN, 4]},
        1e-6,
    ),
    "one element downscales under legacy names": (
        "dropout",
        {"X": [4]},
        {"dropout_prob": 0.25, "is_test": True, "dropout_implementation": "downgrade_in_infer"},
        {"out": [3], "mask": [1]},
        0,
    ),
    "inference has noise too": (
        "rrelu",
        {"x": [-4, 5]},
        {"lower": 0.25, "upper": 0.75, "is_test": True},
        {"out": [-2, 5], "noise": [0.5, 1]},
        0,
    ),
    "classes lie on the last axis": (
        "label_smooth",
        {"label": [[[0, 0, 0, 1]]]},
        {"epsilon": 0.2},
        {"out": [[[0.05, 0.05, 0.05, 0.85]]]},
        1e-6,
    ),
    "no TF32": ("mul", {"x": [[2048.25]], "y": [[1]]}, {}, {"out": [[2048.25]]}, 0),
    "a product over nothing": (
        "mul",
        {"x": typed([], shape=[2, 0]), "y": typed([], shape=[0, 2])},
        {},
        {"out": [[0, 0], [0, 0]]},
        0,
    ),
}
REFUSED = {
    "mode": ("dropout", {"x": [1]}, {"mode": "upscale"}),
    "lower": ("rrelu", {"x": [1]}, {"lower": 0.4, "upper": 0.1}),
    "prior_dist": ("label_smooth", {"label": [[0, 1, 0]], "prior_dist": [0.5, 0.5]}, {}),
}


@pytest.fixture(params=["server", pytest.param("gpu_server", marks=pytest.mark.gpu)])
def post(request):
    http = request.getfixturevalue(request.param).http
    return lambda op, inputs, attrs: http.post(
        f"/ops/{op}", json={"inputs": inputs, "attrs": attrs}
    )


@pytest.mark.parametrize("case", ANSWERS)
def test_answer(post, case):
    *call, expected, tolerance = ANSWERS[case]
    outputs = post(*call).raise_for_status().json()["outputs"]
    assert outputs.keys() == expected.keys()
    for name, values in expected.items():
        got, wanted = np.array(outputs[name]["data"], float), np.array(values, float)
        assert outputs[name]["shape"] == list(wanted.shape)
        np.testing.assert_allclose(got, wanted, rtol=tolerance, strict=True)


@pytest.mark.parametrize("argument", REFUSED)
def test_refusal(post, argument):
    reply = post(*REFUSED[argument])
    assert reply.status_code == 422
    assert f": {argument}: " in reply.json()["detail"]
