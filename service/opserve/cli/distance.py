"""Say how far a stored op's results are from those that it would give in float32."""

import secrets
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from opserve_client import Client, OpserveError
from opserve_kernels.dtypes import FLOATS, NUMPY_DTYPES, HostArray

Inputs = Mapping[str, Any]

TEXTS = (
    "Where is my order?",
    "The battery lasts two days, but the screen is hard to read in sunlight.",
    "I would not watch this film again, even though the music was lovely.",
    "Water boils at a lower temperature in the mountains, because the air is thinner there.",
    "Revenue rose by 12% to $4.3 million in the third quarter, while costs stayed flat.",
    "def mean(values): return sum(values) / len(values)",
    "Take one tablet twice a day with food, and stop at once if a rash appears.",
    "Der Zug nach Hamburg hat heute leider zwanzig Minuten Verspätung.",
    "The tenant shall give thirty days' written notice before leaving the premises.",
    "thanks!! that fixed it, the cable was just loose",
    "She waited by the harbour until the last boat came in. Nobody on board had seen her brother, "
    "so she walked home along the cliffs, and left a lamp burning in the window.",
    "To reset the router, hold the small button on its back for ten seconds. When the light turns "
    "green, join the network that is printed on the label, and choose a new password.",
)
_RANDOM_CALLS = 8


def _random_inputs(stored: Mapping[str, Any], random: np.random.Generator) -> Inputs:
    """Shaped as the op's example. Of integers, only token ids have a range that can be guessed."""
    ports = {given["name"]: given["dtypes"][0] for given in stored["inputs"]}
    tables = [each["shape"][0] for each in stored["weights"].values() if len(each["shape"]) == 2]
    inputs = {}
    for name, example in stored["example"]["inputs"].items():
        is_filled = isinstance(example, dict)
        values = np.full(example["shape"], example["fill"]) if is_filled else np.array(example)
        if ports[name] in FLOATS and "mask" not in name.lower():
            values = random.standard_normal(values.shape)
        elif name == "input_ids" and tables:
            values = random.integers(max(tables), size=values.shape)
        inputs[name] = np.asarray(values, NUMPY_DTYPES[ports[name]])
    return inputs


def _results(client: Client, name: str, stored: Mapping[str, Any]) -> dict[str, HostArray]:
    """Each output, with a row for each sample."""
    if stored["text"]:
        replies = [client.call(name, {"text": TEXTS}, truncate=True).outputs]
    else:
        random, attrs = np.random.default_rng(0), {each["name"] for each in stored["attrs"]}
        plain = {"is_test": True} if "is_test" in attrs else {}
        samples = (_random_inputs(stored, random) for _ in range(_RANDOM_CALLS))
        replies = [client.call(name, inputs, plain).outputs for inputs in samples]
    return {
        output: np.concatenate([np.atleast_1d(reply[output]) for reply in replies])
        for output, array in replies[0].items()
        if array.size
    }


def _agreement(ours: HostArray, true: HostArray) -> str:
    return f"in {(ours == true).sum()} of {true.size}"


def _gaps(name: str, ours: HostArray, true: HostArray) -> Iterator[str]:
    """An infinity or a NaN that both have, as at a masked place, counts as 0."""
    is_left_out = ~np.isfinite(true) & np.isclose(ours, true, equal_nan=True)
    ours, true = (np.where(is_left_out, 0, each).reshape(len(each), -1) for each in (ours, true))
    gaps = abs(ours - true)
    if name == "logprobs":  # its first column and its padding are 0
        yield f"differs by {gaps[true != 0].mean():.2g} on average"
    elif true.shape[1] > 1 and (sizes := np.linalg.norm([ours, true], axis=2).prod(0)).all():
        cosines = (ours * true).sum(1) / sizes
        yield f"mean cosine {cosines.mean():.6f}, worst {cosines.min():.6f}"
    yield f"largest difference {gaps.max():.2g}, in values up to {abs(true).max():.2g}"


def _measures(name: str, ours: HostArray, true: HostArray) -> Iterator[str]:
    if true.dtype.name not in FLOATS:
        yield f"the same {_agreement(ours, true)}"
        return
    yield from _gaps(name, ours.astype(np.float64), true.astype(np.float64))
    # Those of texts or tokens. An image's labels may lie along another axis.
    if name == "logits" and true.ndim in (2, 3) and true.shape[-1] > 1:
        yield f"the same top label {_agreement(ours.argmax(-1), true.argmax(-1))}"


def from_float32(client: Client, stored: Mapping[str, Any]) -> str:
    """It compares with a private op that shares the files, and lasts only meanwhile."""
    version, twin = f"{stored['name']}@{stored['version']}", f"float32-{secrets.token_hex(8)}"
    try:
        client.put(twin, base=version, precision="float32", share=False)
        try:
            ours, true = (_results(client, name, stored) for name in (version, twin))
        finally:
            client.delete(twin)
    except OpserveError as error:
        return f"{stored['precision']} could not be compared with float32: {error}"
    samples = f"{len(TEXTS)} sample texts" if stored["text"] else "random inputs"
    with np.errstate(all="ignore"):
        lines = [f"  {n}: {'; '.join(_measures(n, ours[n], true[n]))}" for n in true]
    return "\n".join([f"{stored['precision']} against float32, on {samples}:", *lines])
