"""Long JSON is read and written in blocks, and means the same as if it were not."""

import base64
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opserve.memory import Lease, SharedMemory
from opserve.settings import Settings
from opserve_client.wire import json_codec, json_text
from opserve_client.wire.message import Memory, WireError


def decode(text, memory=None):
    return json_codec.decode(memoryview(text.encode()), "inputs", memory or Memory())


@pytest.fixture
def parsed_lengths(monkeypatch):
    """The length of each text that is given to Python's parser, which stops all other threads."""
    lengths, raw_decode = [], json.JSONDecoder.raw_decode

    def counted(decoder, text, idx=0):
        lengths.append(len(text))
        return raw_decode(decoder, text, idx)

    monkeypatch.setattr(json.JSONDecoder, "raw_decode", counted)
    return lengths


@pytest.mark.parametrize(
    "shape", [(90_000,), (30_000, 3), (3, 30_000), (1, 2, 45_000), (70_000, 0)], ids=str
)
def test_a_long_list_is_read_and_written_in_blocks(parsed_lengths, shape):
    x = np.arange(np.prod(shape), dtype="f8").reshape(shape)
    text = json.dumps({"inputs": {"x": {"dtype": "float64", "data": x.tolist()}}})
    assert np.array_equal(decode(text).tensors["x"], x)
    assert max(parsed_lengths) < 70_000
    pieces = list(json_codec.encode({"x": x}, {}, "outputs", as_lists=True).pieces)
    assert max(map(len, pieces)) < 200_000
    assert json.loads(b"".join(pieces))["outputs"]["x"]["data"] == x.tolist()


def test_long_spaces_and_escaped_base64_are_read_in_blocks(parsed_lengths):
    x = np.random.default_rng(0).integers(0, 256, 900_000, "u1")
    tensor = {"dtype": "uint8", "shape": x.shape, "data": base64.encodebytes(x).decode()}
    text = json.dumps({"inputs": {"x": tensor}}).replace("/", "\\u002f").replace(" ", " " * 99_999)
    assert np.array_equal(decode(text).tensors["x"], x)
    assert max(parsed_lengths) < 300_000


def test_a_long_typed_array_from_javascript_is_a_list():
    numbers = decode(json.dumps({"inputs": {"x": dict(enumerate(range(70_000)))}})).tensors["x"]
    assert (numbers.values, numbers.shape) == (list(range(70_000)), (70_000,))


@pytest.mark.parametrize(
    ("data", "mention"),
    [
        ([[1]] * 30_000 + [[1, 2]], "ragged"),
        ([[1] * 40_000, [1] * 40_001], "ragged"),
        ([[1] * 40_000, 1], "ragged"),
        ([1] * 40_000 + [[1]], "ragged"),
        ([1] * 40_000 + [{}], "an object"),
        ([1] * 40_000 + [None], "null at element 40000"),
        ([1] * 40_000 + [1e39], "element 40000 overflows"),
        (json.loads("[" * 17 + "1," * 40_000 + "1" + "]" * 17), "rank"),
        ({str(2 * n): 1 for n in range(20_000)}, '"0", "1"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_far_into_a_list_is_named(data, mention):
    with pytest.raises(WireError, match=f"^x: .*{mention}"):
        decode(json.dumps({"inputs": {"x": {"dtype": "float32", "data": data}}}))


def test_a_syntax_error_is_placed_in_the_whole_body():
    text = '{"é": [' + "1," * 50_000 + "x]}"
    with pytest.raises(WireError, match=f"at byte {text.encode().index(b'x')}$"):
        decode(text)


def test_values_are_capped_but_tensors_numbers_are_not_among_them():
    memory = Memory()
    memory.max_field_values = 20_000
    tensors = {f"t{n}": {"data": [[1], [2]] * 20} if n % 2 else [[]] * 40 for n in range(2000)}
    assert len(decode(json.dumps({"inputs": tensors}), memory).tensors) == 2000
    with pytest.raises(WireError, match="at most 20000 JSON values"):
        decode(json.dumps({"attrs": {"a": [0] * 30_000}}), memory)


def test_punctuation_in_strings_is_not_counted_as_values():
    memory = Memory()
    memory.max_field_values = 20_000
    document = {"texts": ['a, "b", [{c\\' * 50] * 1000}
    body = memoryview(json.dumps(document).encode())
    assert json_text.parse_object(body, memory, most_containers=100) == document


def test_far_too_long_a_list_is_refused_before_it_is_parsed(parsed_lengths):
    memory = Memory()
    memory.max_list_items = memory.max_field_values = 50_000
    with pytest.raises(WireError, match="--max-list-items"):
        decode(json.dumps({"inputs": {"x": [0] * 200_000}}), memory)
    assert sum(parsed_lengths) < 100


def test_a_long_string_is_refused_unless_it_is_a_tensors_data():
    with pytest.raises(WireError, match=r"^device: expected at most 16777216 bytes"):
        decode(json.dumps({"device": "a" * (1 << 24) + "a"}))


@pytest.mark.slow
def test_the_largest_graph_is_within_the_caps():
    node = {
        "op": "adamw",
        "inputs": dict.fromkeys(["param", "grad", "moment1", "moment2"], "a"),
        "outputs": dict.fromkeys(["param_out", "moment1_out", "moment2_out"], "b"),
        "attrs": dict.fromkeys(["learning_rate", "step", "beta1", "beta2", "epsilon", "decay"], 1),
    }
    names = list(map(str, range(32_768)))
    inputs = {name: {"dtype": "float32", "shape": [1] * 8, "data": "AAAAAA=="} for name in names}
    graph = {"nodes": [node] * 65_536, "outputs": names, "keep": dict.fromkeys(names, "a")}
    lease = Lease(SharedMemory(Settings(max_inflight_bytes="1GiB")))
    assert decode(json.dumps({**graph, "inputs": inputs}), lease).fields == graph


TEXT = st.text('a"\\,:[]{} é\n😀', max_size=12)
DOCUMENTS = st.dictionaries(
    TEXT,
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | TEXT,
        lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4),
        max_leaves=12,
    ),
    max_size=3,
)


@settings(max_examples=150)
@given(DOCUMENTS, st.sampled_from([None, 2]), st.integers(1, 40), st.randoms(use_true_random=True))
def test_any_blocks_give_what_one_parse_gives(document, indent, block, random):
    text = json.dumps(document, indent=indent, ensure_ascii=random.random() < 0.5)
    at = random.randrange(len(text))
    damaged = text[:at] + random.choice(['"', ",", "]", "}", "[", ":", "\\", ""]) + text[at + 1 :]

    def outcome(text):
        try:
            return json_text.parse_object(memoryview(text.encode()), Memory())
        except WireError:
            return WireError

    expected = outcome(damaged)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("opserve_client.wire.json_cursor.BLOCK", block)
        patch.setattr("opserve_client.wire.json_cursor._STRING_BLOCK", block + 7)
        patch.setattr(json_text, "BLOCK", block)
        assert outcome(text) == document
        assert outcome(damaged) == expected
