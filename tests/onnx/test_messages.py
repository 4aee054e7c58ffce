"""A call that a model cannot take is refused in terms of the caller's own inputs."""

import numpy as np
import pytest

from opserve_kernels.errors import OpError
from tests.onnx.support import Imported, noise, parsed

LOOK_UP = """flat = Identity(input_ids) words = Gather(table, flat)
    length = Shape<start=1>(input_ids) y = Add(words, of_places)"""
PLACES = {
    "sliced": "of_places = Slice(places, start, length)",
    "gathered": "n = Squeeze(length) each = Range(zero, n, one) of_places = Gather(places, each)",
}


def model_of(body):
    text = f"g (int64[batch, tokens] input_ids, float[1] other) => (float[] y) {{ {body} }}"
    tables = {"table": noise(9, 2), "places": noise(512, 2)}
    return Imported(parsed(text, start=[0], zero=0, one=1, **tables))


@pytest.mark.parametrize("form", PLACES)
def test_too_many_tokens(form):
    model, other = model_of(f"{LOOK_UP} {PLACES[form]}"), noise(1)
    assert model({"input_ids": np.zeros((1, 512), int), "other": other})["y"].shape == (1, 512, 2)
    with pytest.raises(
        OpError, match=r"from the input 'input_ids'( of shape \[1, 600\])?\)"
    ) as raised:
        model({"input_ids": np.zeros((1, 600), int), "other": other})
    assert "512" in str(raised.value)


def test_a_bad_token_id():
    model = model_of("inner = Flatten(input_ids) y = Gather(table, inner)")
    with pytest.raises(OpError, match=r"'input_ids'\).*got 9 at \[0, 1\]"):
        model({"input_ids": np.array([[0, 9]]), "other": noise(1)})
