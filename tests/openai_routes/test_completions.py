"""Generated text, through OpenAI's client, LangChain, the SDK and the command line."""

import asyncio
import io
import json
import os
import pty
import subprocess

import numpy as np
import openai
import pytest
from huggingface_hub import snapshot_download
from openai.lib.streaming.chat import ChatCompletionStreamState
from tokenizers import Tokenizer

from opserve_client import AsyncClient, Client, InvalidRequestError
from tests.cli.conftest import opserve as opserve
from tests.models.decoders import (
    CONTEXT,
    END_OF_TURN,
    GENERATED,
    SMOLLM2,
    recorded,
    write_decoder,
)
from tests.models.folders import write_json
from tests.support.server import OPSERVE, Server, clean_environment, wait_until

MESSAGES = [{"role": "system", "content": "be good"}, {"role": "user", "content": "the cat sat é"}]
RENDERED = (
    "<|im_start|>system\nbe good<|im_end|>\n<|im_start|>user\nthe cat sat é<|im_end|>\n"
    "<|im_start|>assistant\n"
)
ENDLESS = {"ignore_eos": True, "return_token_ids": True}
# The client warns of the older route, which is still built.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_decoder(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def served(folder):
    with Server("--op", f"m={folder}") as server:
        yield server
        assert "Traceback" not in server.log
        assert "cat sat" not in server.log


@pytest.fixture(scope="module")
def client(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused") as made:
        yield made


@pytest.fixture(scope="module")
def ops(served):
    with Client(served.url) as made:
        yield made


def test_a_completion_has_transformers_greedy_tokens_and_scores_its_prompt(client, tokenizer):
    tokens, logprobs = (recorded("llama")[name].tolist() for name in ("tokens", "logprobs"))
    prompt, made = tokens[:-GENERATED], tokens[-GENERATED:]
    asked = {"model": "m", "prompt": prompt, "temperature": 0, "extra_body": ENDLESS}
    reply = client.completions.create(**asked, max_tokens=GENERATED, echo=True, logprobs=2)
    (choice,) = reply.choices
    assert (choice.token_ids, reply.prompt_token_ids) == (made, prompt)
    assert (choice.finish_reason, reply.model) == ("length", "m@1")
    assert (choice.logprobs.token_logprobs[0], choice.logprobs.top_logprobs[0]) == (None, None)
    np.testing.assert_allclose(choice.logprobs.token_logprobs[1:], logprobs[1:], atol=1e-3)
    best = [max(top.values()) for top in choice.logprobs.top_logprobs[-GENERATED:]]
    assert best == choice.logprobs.token_logprobs[-GENERATED:]
    assert choice.text == tokenizer.decode(tokens)
    usage = client.completions.create(**asked).usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt), 16)
    assert 0 < usage.prompt_tokens_details.cached_tokens < len(prompt)


def test_several_prompts_are_echoed_with_each_tokens_place(client):
    prompts = ["the cat sat on the mat", "a dog"]
    asked = {"model": "m", "prompt": prompts, "n": 2, "echo": True, "logprobs": 0}
    choices = client.completions.create(**asked, max_tokens=0).choices
    assert [(c.index, c.text, c.finish_reason) for c in choices] == [
        (index, prompts[index // 2], "length") for index in range(4)
    ]
    found = choices[0].logprobs
    assert "".join(found.tokens) == prompts[0]
    assert found.text_offset == np.cumsum([0, *map(len, found.tokens[:-1])]).tolist()
    chunks = list(client.completions.create(**asked, max_tokens=0, stream=True))
    assert sorted(c.choices[0].index for c in chunks if c.choices[0].finish_reason) == [0, 1, 2, 3]


def test_places_count_the_special_tokens_that_a_prompt_spells(client):
    asked = {"model": "m", "prompt": RENDERED.replace("é", "a"), "logprobs": 0, "max_tokens": 1}
    (choice,) = client.completions.create(**asked, echo=True).choices
    tokens, places = choice.logprobs.tokens, choice.logprobs.text_offset
    assert "".join(tokens[:-1]) == asked["prompt"]
    assert places == np.cumsum([0, *map(len, tokens[:-1])]).tolist()
    assert client.completions.create(**asked).choices[0].logprobs.text_offset == places[-1:]


def test_a_chat_goes_through_the_template_and_is_the_same_streamed(client, tokenizer):
    asked = {"model": "m", "messages": MESSAGES, "n": 3, "max_completion_tokens": 40}
    asked |= {"logprobs": True, "top_logprobs": 2, "extra_body": ENDLESS}
    reply = client.chat.completions.create(**asked)
    assert reply.prompt_token_ids == tokenizer.encode(RENDERED).ids
    assert len({choice.message.content for choice in reply.choices}) == 3
    options = {"seed": reply.seed, "stream_options": {"include_usage": True}}
    with client.chat.completions.stream(**asked, **options) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        joined = stream.current_completion_snapshot
    for whole, streamed in zip(reply.choices, joined.choices, strict=True):
        assert whole.message.content == tokenizer.decode(whole.token_ids)
        assert (streamed.message.role, streamed.message.content) == (
            "assistant",
            whole.message.content,
        )
        own = [c for chunk in chunks for c in chunk.choices if c.index == whole.index]
        assert [entry for c in own for entry in c.logprobs.content] == whole.logprobs.content
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + ["length"]
        spelt = b"".join(bytes(entry.bytes) for entry in whole.logprobs.content)
        assert spelt.decode(errors="replace") == tokenizer.decode(whole.token_ids, False)
    assert (chunks[-1].choices, chunks[-1].usage.completion_tokens) == ([], 120)
    assert chunks[0].prompt_token_ids == reply.prompt_token_ids


def test_the_clients_stream_helper_gathers_each_choice_as_it_is_unstreamed(client):
    asked = {"model": "m", "messages": MESSAGES, "n": 8, "seed": 1, "temperature": 1}
    asked |= {"max_tokens": 3, "logprobs": True}
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**asked, stream=True):
        state.handle_chunk(chunk)
    gathered, whole = (
        [(c.index, c.message.content, [t.logprob for t in c.logprobs.content]) for c in r.choices]
        for r in (state.current_completion_snapshot, client.chat.completions.create(**asked))
    )
    assert gathered == whole


def test_messages_as_other_programs_spell_them_give_the_same_prompt(client, tokenizer):
    parts = [{"type": "text", "text": MESSAGES[1]["content"]}]
    messages = [
        {"role": "developer", "content": "be good", "tool_calls": None, "annotations": []},
        {"role": "user", "content": parts},
    ]
    nothing = {
        "tools": [],
        "tool_choice": "auto",
        "response_format": {"type": "text"},
        "stop": None,
    }
    reply = client.chat.completions.create(
        model="m", messages=messages, max_tokens=1, user="u", extra_body=ENDLESS, **nothing
    )
    assert reply.prompt_token_ids == tokenizer.encode(RENDERED).ids


@pytest.mark.parametrize("seed", range(4))
def test_text_ends_before_a_stop_string_that_spans_tokens(ops, seed):
    asked = {"seed": seed, "max_tokens": 60, "ignore_eos": True}
    whole = ops.generate("m", "the cat", **asked).choices[0]
    stop = whole.text[30:39]
    wanted = whole.text[: whole.text.index(stop)]
    (cut,) = ops.generate("m", "the cat", stop=["never seen", stop], **asked).choices
    assert (cut.text, cut.finish_reason) == (wanted, "stop")
    assert cut.token_ids == whole.token_ids[: len(cut.token_ids)] != whole.token_ids
    assert "".join(ops.stream("m", "the cat", stop=stop, **asked)) == wanted
    begun = whole.text[-3:] + "never seen"
    assert "".join(ops.stream("m", "the cat", stop=begun, **asked)) == whole.text


def test_a_chat_ends_with_its_turn_and_logprobs_are_the_ops(ops):
    reply = ops.generate("m", messages=MESSAGES, seed=0, n=8, temperature=2)
    ended = [choice for choice in reply.choices if choice.finish_reason == "stop"]
    assert {choice.token_ids.index(END_OF_TURN) - len(choice.token_ids) for choice in ended} == {-1}
    tokens = np.array([reply.prompt_token_ids + ended[0].token_ids])
    scored = ops.call("m", {"input_ids": tokens}).outputs["logprobs"][0]
    np.testing.assert_array_equal(scored[len(reply.prompt_token_ids) :], ended[0].logprobs)


@pytest.mark.slow
def test_what_is_left_out_comes_from_the_generation_config(ops, tmp_path):
    folder = write_decoder(tmp_path)
    given = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3}
    asked = {"prompt": "the cat", "seed": 5}
    wanted = ops.generate("m", **asked, **given, max_tokens=9).choices[0].token_ids
    assert wanted != ops.generate("m", **asked, max_tokens=9).choices[0].token_ids
    greedy = ops.generate("m", **asked, temperature=0).choices[0].token_ids
    for config, tokens in (
        (given | {"max_new_tokens": 9, "min_p": None}, wanted),
        ({"do_sample": False, "eos_token_id": [greedy[3]]}, greedy[: greedy.index(greedy[3]) + 1]),
    ):
        write_json(folder / "generation_config.json", config)
        ops.put("own", folder)
        assert ops.generate("own", **asked).choices[0].token_ids == tokens
    write_json(folder / "generation_config.json", {"num_beams": 4})
    with pytest.raises(InvalidRequestError, match=r"generation_config\.json: num_beams"):
        ops.put("own", folder)


_IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
_CALLED = [{"role": "assistant", "content": "", "tool_calls": [{"id": "1"}]}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"tools": [{"type": "function"}]}, "tools", "not built"),
        ({"response_format": {"type": "json_object"}}, "response_format", "not built"),
        ({"logit_bias": {"1": 5}}, "logit_bias", "not built"),
        ({"guided_regex": "a+"}, None, "guided_regex"),
        ({"messages": _IMAGE}, "messages", "image_url"),
        ({"messages": _CALLED}, "messages", "tool_calls"),
        ({"messages": [{"role": ["user"], "content": "a"}]}, "messages", "role"),
        ({"messages": [{"role": "user", "content": "a", "name": [[]]}]}, "messages", "name"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "user", "content": "é" * CONTEXT}]}, "messages", str(CONTEXT)),
        ({"max_tokens": CONTEXT}, "max_tokens", str(CONTEXT)),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens", "one value"),
        ({"temperature": -1}, "temperature", "0"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs"),
        ({"n": 10**9}, "n", "2048"),
        ({"prompt": [5, 10**30]}, "prompt", "token ids"),
        ({"prompt": [-1]}, "prompt", "token ids"),
        ({"prompt": ["a", [1]]}, "prompt", "expected"),
        ({"prompt": []}, "prompt", "at least one"),
        ({"prompt": ""}, "prompt", "at least one"),
        ({"prompt": [5] * CONTEXT}, "prompt", str(CONTEXT)),
        # If it were decoded first, its echoes would be refused for their memory.
        ({"prompt": [337] * 200_000, "echo": True, "n": 2048}, "prompt", str(CONTEXT)),
        ({"prompt": [[5]] * 2049}, "prompt", "2048 prompts"),
        ({"prompt": "é" * 2 * CONTEXT}, "prompt", str(CONTEXT)),
    ],
)
def test_a_bad_request_is_a_400_that_names_its_field(served, body, param, words, stream):
    route, usual = ("", {}) if "prompt" in body else ("chat/", {"messages": MESSAGES})
    asked = {"model": "m", "stream": stream, **usual, **body}
    reply = served.http.post(f"/v1/{route}completions", content=json.dumps(asked))
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, param), error
    assert words in error["message"]
    assert "truncate" not in error["message"]  # these routes have no such field


def test_very_many_lists_are_refused_before_they_are_all_parsed(served):
    body = b'{"model": "m", "prompt": [' + b"[1]," * 10**6 + b"not JSON"
    reply = served.http.post("/v1/completions", content=body)
    assert reply.status_code == 413
    assert "at most 65536 lists and objects" in reply.json()["error"]["message"]


def test_a_deeply_nested_message_is_refused(served):
    """A long body is parsed on a thread, whose stack has room for more levels."""
    for depth in range(900, 1000, 4):
        message = '{"role": "user", "content": "a", "x": ' + "[" * depth + "]" * depth + "}"
        body = '{"inputs": {"messages": [' + message + "]}}" + " " * 70_000
        assert served.http.post("/ops/m/tokenize", content=body).status_code in (400, 422)


def test_commands_list_the_stored_models_for_an_unknown_name(served, opserve, tmp_path):
    (tmp_path / "data.csv").write_text(
        "text,label\n" + "".join(f"{n},{n % 2}\n" for n in range(40))
    )
    for line in ("get smol folder", "tune smol data.csv --as new"):
        message = opserve.refuses(f"{line} --url {served.url}")
        assert "the stored ops are m," in message
        assert "gelu" not in message


def test_a_stream_that_is_closed_stops_the_work(served, ops):
    def generated():
        return served.metric("opserve_generation_tokens_total", kind="generated")

    before, asked = generated(), {"prompt": "a", "n": 200, "max_tokens": 600, "ignore_eos": True}
    with served.http.stream(
        "POST", "/v1/completions", json={"model": "m", "stream": True, **asked}
    ):
        pass
    wait_until(lambda: served.metric("opserve_inflight_bytes") == 0)
    assert ops.generate("m", "a", max_tokens=1).choices[0].token_ids
    assert generated() - before < 200 * 600 // 4


def test_the_async_client_gives_the_same(served, ops):
    asked = {"messages": MESSAGES, "seed": 3, "max_tokens": 12}

    async def ask():
        async with AsyncClient(served.url) as client:
            pieces = [piece async for piece in client.stream("m", **asked)]
            with pytest.raises(InvalidRequestError, match="absent"):
                await anext(client.stream("absent", "a"))
            return (await client.generate("m", **asked)).choices, "".join(pieces)

    wanted = ops.generate("m", **asked)
    assert asyncio.run(ask()) == (wanted.choices, wanted.text)


def test_the_command_answers_a_message_and_a_pipe(served, ops, opserve, monkeypatch):
    wanted = ops.generate("m", messages=MESSAGES, seed=3, max_tokens=12).text + "\n"
    line = f"chat m --url {served.url} --system 'be good' --seed 3 --max-tokens 12"
    for words, piped in (("the cat sat é", ""), ("", "\ufeffthe cat sat é\r\n")):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped.encode())))
        assert opserve.succeeds(f"{line} {words}") == wanted
    assert "expected a MESSAGE" in opserve.refuses(line)


@pytest.mark.slow
def test_the_command_holds_a_conversation_at_a_terminal(served, ops):
    messages, asked = [], {"seed": 1, "max_tokens": 9}
    for line in ("the cat", "a dog"):
        messages.append({"role": "user", "content": line})
        answer = ops.generate("m", messages=messages, **asked).text
        messages.append({"role": "assistant", "content": answer})
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"the cat\n\na dog\n\x04")
    command = [*OPSERVE, "chat", "m", "--url", served.url, "--seed", "1", "--max-tokens", "9"]
    printed = subprocess.check_output(command, stdin=terminal, env=clean_environment(), timeout=60)
    os.close(keyboard), os.close(terminal)
    assert printed.decode() == f"> {messages[1]['content']}\n> > {answer}\n> \n"


@pytest.mark.slow
def test_langchain_chats_with_smollm2_as_transformers_does(served, ops):
    from langchain_openai import ChatOpenAI

    ops.put("smol", SMOLLM2["repo_id"], timeout=300)
    tokenizer = Tokenizer.from_file(f"{snapshot_download(**SMOLLM2)}/tokenizer.json")
    tokens = recorded("SmolLM2")["tokens"].tolist()
    question = tokenizer.decode(tokens[:-GENERATED]).split("\nuser\n")[1].split("\n")[0]
    where = {"model": "smol", "base_url": f"{served.url}/v1", "api_key": "unused"}
    chat = ChatOpenAI(**where, temperature=0, max_tokens=GENERATED)
    answer = chat.invoke(question)
    # The recording goes on past the end of the turn.
    end = tokens.index(tokenizer.token_to_id("<|im_end|>"), -GENERATED) + 1
    assert answer.content == tokenizer.decode(tokens[-GENERATED:end])
    assert answer.usage_metadata["total_tokens"] == end
    assert "".join(chunk.content for chunk in chat.stream(question)) == answer.content
