"""Text as a stored model's input."""

import io

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from opserve_client import Client
from tests.models.folders import HIDDEN, MAX_LENGTH
from tests.stored.support import delete_all, outputs_of
from tests.support.simulated_gpu.machine import Machine
from tests.support.wire import assert_problem
from tests.text.support import encodings, expected, send, sentences, store_folder, values_of

ARROW = {"content-type": "application/vnd.apache.arrow.stream"}
LONG = "cat " * 200


@pytest.fixture(scope="module")
def served(server, embedder, reranker):
    store_folder(server, "e", embedder)
    store_folder(server, "r", reranker)
    yield server
    delete_all(server)


def as_stream(table):
    with pa.ipc.new_stream(sink := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def test_texts_have_the_bits_of_their_padded_tokens_in_any_company(served, embedder):
    texts = ["", " ", "[SEP]", "a\0b", *sentences(300)]  # several packs
    whole = values_of(reply := send(served, "e", texts))
    np.testing.assert_array_equal(whole, expected(embedder, texts))
    assert (reply.json()["op"][:2], reply.json()["truncated"]) == ("e@", [])
    np.testing.assert_array_equal(values_of(send(served, "e", texts[7])), whole[7:8])
    assert values_of(send(served, "e", [])).shape == (0, HIDDEN)


def test_more_rows_than_a_pack_has_room_for_in_a_long_body(served, embedder):
    """Over 64 KiB, JSON takes another parser."""
    texts = ["", "a", "cat"] * 6000
    reply = send(served, "e", texts, encoding="base64")
    with Client(served.url) as ops:
        got = ops.call("e", {"text": texts}).outputs["embedding"]
    assert reply.json()["outputs"]["embedding"]["shape"] == [18000, HIDDEN]
    np.testing.assert_array_equal(got, np.tile(expected(embedder, texts[:3]), (6000, 1)))


def test_pairs_have_their_token_types(served, reranker):
    queries, passages = sentences(20, 1, 8), sentences(20, 2)
    got = values_of(send(served, "r", queries, passages))
    np.testing.assert_array_equal(got, expected(reranker, queries, passages))


def test_a_prompt_is_chosen_by_name(served, embedder):
    got = values_of(send(served, "e", ["a cat"], prompt_name="query"))
    np.testing.assert_array_equal(got, expected(embedder, ["query: a cat"]))


def test_a_long_text_is_refused_unless_the_call_or_the_model_truncates(served, embedder):
    texts = ["a", LONG, "dog", LONG * 100]
    assert_problem(send(served, "e", texts), 422, "invalid_request", "text[1]", "128", "got 202")
    cut = send(served, "e", texts, truncate=True)
    np.testing.assert_array_equal(values_of(cut), expected(embedder, texts, limit=MAX_LENGTH))
    assert cut.json()["truncated"] == [1, 3]
    assert served.http.put("/ops/cuts?base=e&truncate=true").json()["text"]["truncate"]
    assert served.http.put("/ops/cuts?base=e").json()["text"]["truncate"]  # it keeps its options
    assert send(served, "cuts", texts).json()["outputs"] == cut.json()["outputs"]
    assert_problem(send(served, "cuts", texts, truncate=False), 422, "invalid_request", "text[1]")


@pytest.mark.parametrize(
    ("body", "mention"),
    [
        ({"inputs": {"text": ["a", 1]}}, "text[1]: expected a string, got a number"),
        ({"inputs": {"text": ["a", None]}}, "text[1]: expected a string, got a null"),
        ({"inputs": {"text": {"a": "b"}}}, "got an object"),
        ({"inputs": {"text_pair": ["a"]}}, "text: this input is required"),
        ({"inputs": {"text": ["a"], "text_pair": ["a", "b"]}}, "text_pair: expected one for each"),
        ({"inputs": {"text": ["a"], "input_ids": [[1]]}}, "input_ids: expected no tensor beside"),
        ({"inputs": {"text": ["a"]}, "outputs": ["last_hidden_state"]}, "only embedding"),
        ({"inputs": {"text": ["a"]}, "prompt_name": "qurey"}, "query"),
        ({"inputs": {"text": ["a"]}, "attrs": {"is_test": False}}, "attrs"),
        ({"inputs": {"text": ["a"]}, "device": "cuda"}, "device"),
        ({"inputs": {"messages": []}}, "only /tokenize"),
        ({"text": "a"}, "text: expected this input inside the object `inputs`"),
    ],
)
def test_a_wrong_call_names_its_fault(served, body, mention):
    assert_problem(served.http.post("/ops/e", json=body), 422, "invalid_request", mention)


def test_half_an_emoji_is_refused_by_its_place(served):
    reply = served.http.post("/ops/e", content=rb'{"inputs": {"text": ["a", "cut \ud83d"]}}')
    assert_problem(reply, 422, "invalid_request", "text[1]", "character 4")


def test_the_work_is_bounded_before_it_starts(served):
    assert_problem(send(served, "e", [""] * 65537), 413, "too_large", "65536 rows")
    blank = send(served, "e", [" " * 2**21 + "a"], truncate=True)
    assert_problem(blank, 413, "too_large", "text[0]", "characters")


def test_a_polars_column_of_strings_comes_back_as_a_column_of_vectors(served, embedder):
    texts = sentences(50)
    frame = pl.DataFrame({"id": range(50), "review": texts})
    frame = frame.with_columns(kind=pl.col("review").cast(pl.Categorical))
    for path, sent in [
        ("/ops/e", frame.select(text="review")),
        ("/ops/e?inputs.text=review", frame),
        ("/ops/e?inputs.text=kind", frame),
    ]:
        reply = served.http.post(
            path, content=sent.write_ipc_stream(None).getvalue(), headers=ARROW
        )
        assert reply.status_code == 200, reply.text
        vectors = pl.read_ipc_stream(reply.content)["embedding"].to_numpy()
        np.testing.assert_array_equal(vectors, expected(embedder, texts))
    with Client(served.url) as ops:
        np.testing.assert_array_equal(
            ops.call("e", {"text": frame["review"]}).outputs["embedding"], vectors
        )


@pytest.mark.parametrize(
    ("columns", "mention"),
    [
        ({"text": ["a", None]}, "text[1]: expected a string, got a null"),
        ({"text": [1, 2]}, "expected a column of strings"),
        ({"text": ["a"], "id": [7]}, "?inputs.text=column"),
    ],
)
def test_a_wrong_table_names_its_fault(served, columns, mention):
    reply = served.http.post("/ops/e", content=as_stream(pa.table(columns)), headers=ARROW)
    assert_problem(reply, 422, "invalid_request", mention)


def test_tokenize_makes_the_inputs_that_give_the_same_answer(served, reranker):
    queries, passages = ["a cat", "the red sky"], [LONG, "water"]
    reply = send(served, "r/tokenize", queries, passages, truncate=True)
    inputs, found = outputs_of(reply), encodings(reranker, queries, passages, MAX_LENGTH)
    spare = [0] * (MAX_LENGTH - len(found[1]))
    assert inputs == {
        "input_ids": [found[0].ids, found[1].ids + spare],
        "attention_mask": [found[0].attention_mask, found[1].attention_mask + spare],
        "token_type_ids": [found[0].type_ids, found[1].type_ids + spare],
    }
    assert reply.json()["truncated"] == [0]
    np.testing.assert_array_equal(
        values_of(served.http.post("/ops/r", json={"inputs": inputs})),
        values_of(send(served, "r", queries, passages, truncate=True)),
    )
    assert_problem(send(served, "gelu/tokenize", "a"), 422, "invalid_request", "a text model")
    chat = send(served, "r/tokenize", messages=[{"role": "user", "content": "a"}])
    assert_problem(chat, 422, "invalid_request", "no chat template")


def test_a_description_has_the_facts_and_an_example_that_works(served):
    described = served.http.get("/ops/r").json()
    facts = {"kind": "classifier", "max_length": MAX_LENGTH, "size": 1, "labels": ["label 0"]}
    assert facts.items() <= described["text"].items()
    assert values_of(served.http.post("/ops/r", json=described["example"])).shape == (2, 1)
    assert "text_pair" in str(served.http.get("/openapi.json").json()["paths"]["/ops/r"])


@pytest.mark.slow
def test_a_simulated_gpu_agrees_with_the_cpu(start_server, tmp_path, embedder):
    pytest.importorskip("cupy")
    environment = Machine(tmp_path).environment(gpus=1, memory_bytes=256 << 20)
    server, texts = start_server("--device", "cuda", env=environment), sentences(4, most_words=6)
    store_folder(server, "e", embedder)
    reply = send(server, "e", texts, device="cuda")
    assert reply.json()["backend"] == "cuda"
    np.testing.assert_allclose(values_of(reply), expected(embedder, texts), atol=1e-5)
