"""Embeddings, reranking and classification, through the clients that people already use."""

import json
import shutil
import subprocess

import numpy as np
import openai
import pytest

from opserve_client import Client
from tests.models import cases
from tests.models.folders import HIDDEN, write_folder
from tests.support.programs import require
from tests.support.server import Server
from tests.text.support import encodings, expected, sentences

KEY, OTHER_KEY = "first-key-0123456789", "other-key-0123456789"
LABELS = ["bad", "so-so", "good"]
_RERANK = {"model": "reranker", "query": "a", "documents": ["b"]}
MODELS = {
    "embedder": cases.SMALL["bert"],  # which does not normalise
    "reranker": cases.SMALL["reranker"],
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {n: write_folder(tmp_path_factory.mktemp(n), **given) for n, given in MODELS.items()}


@pytest.fixture(scope="module")
def served(folders):
    with Server(env={"OPSERVE_API_KEYS": f"{KEY},{OTHER_KEY}"}) as server:
        with Client(server.url, api_key=KEY) as ops:
            for name, folder in folders.items():
                ops.put(name, folder)
        yield server
        assert "Traceback" not in server.log
        assert "cat sat" not in server.log


@pytest.fixture
def store_extra(served, tmp_path):
    """Stores one more model, as "extra"."""
    with Client(served.url, api_key=KEY) as ops:
        yield lambda **given: ops.put("extra", write_folder(tmp_path, **given))
        ops.delete("extra")


@pytest.fixture(scope="module")
def client(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key=KEY) as made:
        yield made


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def vectors_of(reply):
    assert [row.index for row in reply.data] == list(range(len(reply.data)))
    return np.float32([row.embedding for row in reply.data])


def test_openai_gets_the_references_vectors_at_unit_length(client):
    asked = {"model": "embedder", "input": cases.TEXTS, "extra_body": {"truncate": True}}
    reply, reference = client.embeddings.create(**asked), cases.recorded("small", "bert")
    np.testing.assert_allclose(vectors_of(reply), unit(reference["out"]), atol=2e-5, rtol=0)
    assert reply.model == "embedder@1"
    assert len(cases.TEXTS) - 1 in reply.truncated
    as_floats = client.embeddings.create(**asked, encoding_format="float")
    np.testing.assert_array_equal(vectors_of(as_floats), vectors_of(reply))
    cut = vectors_of(client.embeddings.create(**asked, dimensions=10))
    np.testing.assert_allclose(cut, unit(reference["out"][:, :10]), atol=1e-4, rtol=0)


def test_a_text_has_the_same_bits_alone_and_among_the_most_inputs(client, folders):
    texts = sentences(2048, most_words=4)
    reply = client.embeddings.create(model="embedder", input=texts)
    tokens = sum(map(len, encodings(folders["embedder"], texts)))
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (tokens, tokens)
    for row in (0, 1000, 2047):
        alone = client.embeddings.create(model="embedder@1", input=texts[row], user="anyone")
        assert alone.data[0].embedding == reply.data[row].embedding


@pytest.mark.slow
def test_a_prompt_is_chosen_by_name(client, store_extra, tmp_path):
    store_extra(**cases.SMALL["prompt"])

    def embedded(**more):
        return vectors_of(client.embeddings.create(model="extra", input="a cat", extra_body=more))

    for vector, text in (
        (embedded(), "query: what is a cat"),
        (embedded(prompt_name="passage"), "a cat"),
    ):
        np.testing.assert_allclose(vector, expected(tmp_path, [text]), atol=1e-6)


def test_curl_needs_no_header_but_the_key(served, folders):
    require("curl")
    body = '\ufeff{"model": "embedder", "input": ["a cat", "a dog"]}\r\n'
    command = [shutil.which("curl"), "-sf", "--noproxy", "*", f"{served.url}/v1/embeddings"]
    reply = json.loads(subprocess.check_output([*command, "--oauth2-bearer", KEY, "-d", body]))
    wanted = unit(expected(folders["embedder"], ["a cat", "a dog"]))
    np.testing.assert_allclose([row["embedding"] for row in reply["data"]], wanted, atol=1e-6)


@pytest.mark.slow
def test_langchain_embeds_text_and_is_told_how_to_send_it(served, folders):
    from langchain_openai import OpenAIEmbeddings

    texts = ["the cat sat", "", "a dog"]
    where = {"model": "embedder", "base_url": f"{served.url}/v1", "api_key": KEY}
    embedder = OpenAIEmbeddings(**where, check_embedding_ctx_length=False)
    wanted = unit(expected(folders["embedder"], texts))
    np.testing.assert_allclose(embedder.embed_documents(texts), wanted, atol=1e-6)
    np.testing.assert_allclose(embedder.embed_query(texts[0]), wanted[0], atol=1e-6)
    # By default it sends OpenAI's token ids, from a vocabulary that it would first download.
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        embedder.client.create(model="embedder", input=[[1820, 8415]])


def ranked(folder, query, documents):
    scores = sigmoid(expected(folder, [query] * len(documents), documents)[:, 0])
    return sorted(enumerate(scores.tolist()), key=lambda row: -row[1])


@pytest.mark.slow
@pytest.mark.parametrize("version", ["Client", "ClientV2"])
def test_cohere_reranks(served, folders, version):
    import cohere

    documents = sentences(9, most_words=12)
    reranker = getattr(cohere, version)(api_key=KEY, base_url=served.url)
    asked = {"model": "reranker", "query": "what is red", "documents": documents}
    found = [(row.index, row.relevance_score) for row in reranker.rerank(**asked, top_n=4).results]
    wanted = ranked(folders["reranker"], "what is red", documents)[:4]
    np.testing.assert_allclose(found, wanted, atol=1e-6)
    with pytest.raises(cohere.NotFoundError):
        reranker.rerank(**asked | {"model": "absent"})


def test_a_reranker_gives_the_sigmoid_of_the_references_logit_best_first(served, folders):
    def results(query, documents, **more):
        asked = {"model": "reranker", "query": query, "documents": documents, **more}
        return served.http.post("/v1/rerank", json=asked).json()["results"]

    (found,) = results(cases.TEXTS[1], [cases.PAIRS[1]])
    logit = cases.recorded("small", "reranker")["out"][1, 0]
    assert found == {"index": 0, "relevance_score": pytest.approx(sigmoid(logit), abs=1e-5)}
    documents = sentences(9, most_words=12)
    rows = results("a dog", [{"text": text} for text in documents], return_documents=True, top_n=99)
    order = [index for index, _ in ranked(folders["reranker"], "a dog", documents)]
    assert [(r["index"], r["document"]["text"]) for r in rows] == [(i, documents[i]) for i in order]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "function"),
    [
        (None, lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)),
        ("multi_label_classification", sigmoid),
        ("regression", lambda x: x),
    ],
)
def test_classifying_follows_the_problem_type(served, store_extra, problem, function):
    store_extra(**cases.SMALL["bert head"] | {"labels": LABELS, "problem_type": problem})
    refusal = served.http.post("/v1/rerank", json=_RERANK | {"model": "extra"})
    assert "3 labels" in refusal.json()["error"]["message"]
    asked = {"model": "extra", "input": cases.TEXTS, "truncate": True}
    rows = served.http.post("/v1/classify", json=asked).json()["data"]
    logits = cases.recorded("small", "bert head")["out"]
    np.testing.assert_allclose([row["probs"] for row in rows], function(logits), atol=2e-5, rtol=0)
    assert [(r["index"], r["label"]) for r in rows] == list(
        enumerate(np.take(LABELS, logits.argmax(1)))
    )


def test_a_key_sees_only_the_models_that_it_may_call(served, client):
    assert [model.id for model in client.models.list()] == sorted(MODELS)
    assert client.models.retrieve("reranker@1").root == "reranker@1"
    other = client.with_options(api_key=OTHER_KEY)
    assert list(other.models.list()) == []
    for call in (
        lambda: other.models.retrieve("embedder"),
        lambda: other.embeddings.create(model="embedder", input="a"),
        lambda: client.models.retrieve("an-org/a-model"),
    ):
        with pytest.raises(openai.NotFoundError, match="unknown model") as caught:
            call()
        assert caught.value.code == "model_not_found"
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


@pytest.mark.parametrize(
    ("route", "body", "status", "param", "words"),
    [
        ("embeddings", {"input": [1, 2]}, 400, "input", "check_embedding_ctx_length=False"),
        ("embeddings", {"input": []}, 400, "input", "at least 1"),
        ("embeddings", {"input": ["a"] * 2049}, 400, "input", "at most 2048 items, got 2049"),
        ("embeddings", {"input": ["a", None]}, 400, "input", "string"),
        ("embeddings", {"input": ["a", "\ud800"]}, 400, "input", ""),
        ("embeddings", {"input": ["a", "the cat sat " * 99]}, 400, "input", "input[1]"),
        ("embeddings", {"dimensions": HIDDEN + 1}, 400, "dimensions", f"the model's {HIDDEN}"),
        ("embeddings", {"encoding_format": "int8"}, 400, "encoding_format", "base64"),
        ("embeddings", {"inputs": "a"}, 400, None, "inputs"),
        ("embeddings", {"model": None}, 400, "model", "required"),
        ("embeddings", {"model": "reranker"}, 400, "model", "/v1/rerank"),
        ("embeddings", {"model": "gelu"}, 404, None, "unknown model"),
        ("embeddings", {"model": "embeder"}, 404, None, "embedder"),
        ("embeddings", {"model": "embedder@7"}, 404, None, "embedder"),
        ("classify", {}, 400, "model", "/v1/embeddings"),
        ("rerank", _RERANK | {"max_tokens_per_doc": 9}, 400, "max_tokens_per_doc", "not built"),
        ("rerank", _RERANK | {"documents": ["b", "a " * 200]}, 400, None, "documents[1]"),
        ("responses", {}, 404, None, "route"),
    ],
)
def test_an_error_has_openais_form_and_is_not_retried(served, route, body, status, param, words):
    usual = {} if route == "rerank" else {"model": "embedder", "input": "a"}
    reply = served.http.post(f"/v1/{route}", content=json.dumps(usual | body))
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (status, param), error
    assert error.keys() == {"message", "type", "param", "code"}
    assert words in error["message"]
    assert reply.headers["x-should-retry"] == "false"


def test_a_deadline_is_not_retried_in_vain(served, client):
    def timed_out():
        return served.metric("opserve_requests_total", status=504)

    with pytest.raises(openai.InternalServerError, match="no result within"):
        client.embeddings.create(
            model="embedder", input=sentences(999), extra_body={"timeout": 1e-4}
        )
    assert timed_out() == 1


def test_the_documents_examples_work_as_they_are(served):
    paths = served.http.get("/openapi.json").json()["paths"]
    for path in ("/v1/embeddings", "/v1/rerank", "/v2/rerank", "/v1/classify"):
        example = paths[path]["post"]["requestBody"]["content"]["application/json"]["example"]
        assert served.http.post(path, json=example).status_code == 200
