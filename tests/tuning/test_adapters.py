"""Adapters: PEFT's answers, the same bits in any batch, and the folders that are refused."""

import json
import os
import re
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from opserve.state.versions import FILES, load_version, map_weights, read_adapter_of, write_manifest
from opserve_client import InvalidRequestError
from opserve_kernels.errors import OpError
from opserve_kernels.models.bank import Bank, Layout, factors_of, fit_together
from opserve_kernels.ops.registry import Registry
from tests.generation.support import body, generate, put, reply_to
from tests.models.folders import write_json
from tests.support.server import wait_until
from tests.text.support import send, sentences, values_of
from tests.tuning import support
from tests.tuning.conftest import NAMES

SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "variant"),
    [
        pytest.param(kind, variant, marks=() if (kind[0], variant) == ("l", "patterns") else SLOW)
        for kind in NAMES
        for variant in support.ADAPTERS
    ],
)
def test_an_adapter_gives_pefts_logits(ops, stored, folders, recorded, tmp_path, kind, variant):
    base, options = stored(NAMES[kind]), support.ADAPTERS[variant]
    ops.put(
        "own",
        support.write_adapter(tmp_path, folders[base], support.LAYERS[kind], **options),
        base=base,
    )
    tokens = {name: support.batch(0)[name] for name in ("input_ids", "attention_mask")}
    logits = ops.call("own", tokens, outputs=["logits"]).outputs["logits"]
    found = logits if logits.ndim == 2 else logits[:, 3, :16]
    np.testing.assert_allclose(found, recorded[f"{kind}/{variant}"], atol=1e-4)


@SLOW
def test_an_adapter_has_its_bases_precision(opserve, server, ops, stored, folders, tmp_path):
    """Its scale is 0, so it has its base's bits."""
    files = support.write_adapter(tmp_path / "idle", folders["lm"], ["q_proj"], lora_alpha=0)
    ops.put("narrow", base=stored("lm"), precision="int8")
    assert "float32" not in opserve.succeeds(f"put idle {files} --base narrow --url {server.url}")
    assert ops.describe("idle")["precision"] == "int8"
    own, narrow, full = (
        ops.call(name, {"text": sentences(2, 0, 3)}).outputs["logprobs"]
        for name in ("idle", "narrow", "lm")
    )
    assert (np.array_equal(own, narrow), np.array_equal(own, full)) == (True, False)
    with pytest.raises(InvalidRequestError, match="an adapter's base keep their own"):
        ops.put("idle", files, base="narrow", precision="float32")
    assert ops.put("idle", files, base="lm")["precision"] == "float32"


def put_several(ops, base, folder, path, layers):
    """They differ in their ranks and their layers."""
    for n, rank in enumerate((1, 4, 9)):
        own = support.write_adapter(path / str(n), folder, layers[n % 2 :], seed=n, r=rank)
        yield ops.put(f"{base}-{n}", own, base=base)["name"]


@SLOW
@pytest.mark.parametrize(
    ("base", "layers", "precision"),
    [("cls", ["query", "dense", "classifier"], None), ("lm", ["q_proj", "up_proj"], "int8")],
)
def test_adapters_batch_together_with_the_bits_that_each_has_alone(
    server, ops, folders, stored, tmp_path, base, layers, precision
):
    folder, base = folders[base], ops.put("mixed", folders[base], precision=precision)["name"]
    names, texts = [base, *put_several(ops, base, folder, tmp_path, layers)], sentences(2, 0, 3)
    tokens = ops.tokenize(base, texts)
    alone = {name: next(iter(ops.call(name, tokens).outputs.values())) for name in names}
    assert len({values.tobytes() for values in alone.values()}) == len(names)

    def has_shared_a_batch():
        with ThreadPoolExecutor(len(names)) as threads:
            os.kill(pid := server.workers()[0]["pid"], signal.SIGSTOP)  # so that the calls queue
            pending = threads.map(lambda name: send(server, name, texts), names)
            time.sleep(0.2)
            os.kill(pid, signal.SIGCONT)
            replies = list(pending)
        for name, reply in zip(names, replies, strict=True):
            assert np.array_equal(values_of(reply), alone[name])
        return any(re.search(r"batch\D*[34]", reply.headers["server-timing"]) for reply in replies)

    wait_until(has_shared_a_batch, 60)
    ops.delete(base)
    assert np.array_equal(*ops.call(names[1], {"text": texts}).outputs.values(), alone[names[1]])
    for name in names[1:]:
        ops.delete(name)


@SLOW
def test_streams_of_several_adapters_have_the_bits_that_each_has_alone(
    ops, stored, folders, tmp_path
):
    """The widest cannot share a step with another. All have one prompt, but no common cache."""
    wide = support.write_adapter(tmp_path / "wide", folders["lm"], ["o_proj"], r=260)
    names = [stored("lm"), *put_several(ops, "lm", folders["lm"], tmp_path, ["k_proj", "up_proj"])]
    names.append(ops.put("wide", wide, base="lm")["name"])
    prompt, options = list(range(5, 45)), {"max_tokens": 24, "seed": 1, "ignore_eos": True}
    with ThreadPoolExecutor(len(names)) as threads:
        together = list(threads.map(lambda name: ops.generate(name, prompt, **options), names))
    for name, answer in zip(names, together, strict=True):
        (choice,), again = answer.choices, ops.generate(name, prompt, **options)
        assert (answer.cached_tokens, again.cached_tokens, again.choices) == (0, 32, [choice])
        scored = ops.call(name, {"input_ids": [prompt + choice.token_ids]}).outputs["logprobs"]
        assert np.array_equal(scored[0, len(prompt) :], np.float32(choice.logprobs))
    assert len({answer.choices[0].logprobs[0] for answer in together}) == len(names)


def load(path, files, uses=()):
    (path / FILES).parent.mkdir(parents=True, exist_ok=True)
    (path / FILES).symlink_to(files)
    write_manifest(path, "model", FILES, {}, dict(uses), sync=False)
    return load_version(path, Registry(()), {})


def test_a_bank_holds_each_adapter_in_order_whatever_came_before(folders, tmp_path):
    base, random = load(tmp_path / ("0" * 32), folders["lm"]), np.random.default_rng(0)
    versions = []
    for n, rank in enumerate((1, 3, 4, 7, 8, 300)):
        layers = ["q_proj", "v_proj"][: 1 + n % 2]
        files = support.write_adapter(tmp_path / str(n), folders["lm"], layers, seed=n, r=rank)
        versions.append(load(tmp_path / f"{n + 1:032}", files, {"base": base}))
    *small, wide = (version.adapter for version in versions)
    arrays = {version.adapter: map_weights(version.folder) for version in versions}
    weights, layout = base.op.stored.weights, Layout.of(small[3:])
    assert (fit_together([wide], weights), fit_together([wide, small[0]], weights)) == (True, False)
    bank = Bank(layout, weights)
    for _ in range(20):
        wanted = [small[n] for n in random.choice(len(small), 2, replace=False)]
        for adapter in bank.lacking(wanted):
            bank.add(adapter, arrays[adapter])
        for adapter in wanted:
            is_own = bank.by_column == bank.numbers[adapter]
            for name, first, second in layout.places(weights):
                down = bank.factors[first].reshape(-1, layout.width)[:, is_own]
                up = bank.factors[second].reshape(layout.width, -1)[is_own]
                if change := adapter.changes.get(name):
                    assert all(map(np.array_equal, (down, up), factors_of(change, arrays[adapter])))
                else:
                    assert not up.any()


LAYER = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("options", "tensors", "cause"),
    [
        ({"use_dora": True}, {}, "'use_dora' is not built"),
        ({"modules_to_save": ["lm_head"]}, {}, "'modules_to_save' is not built"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights"),
        ({"peft_type": "IA3"}, {}, "peft_type"),
        ({"alpha_pattern": {"(a+)+$": 1}}, {}, "alpha_pattern"),
        ({"r": 5}, {}, r"expected floats of the shape \[5, 64\]"),
        ({}, {f"{LAYER}.lora_B.weight": None}, r"lora_B.weight': expected floats.*got none"),
        ({}, {"base_model.model.lm_head.lora_A.weight": (4, 64)}, "expected a linear layer"),
        ({}, {f"{LAYER}.lora_magnitude_vector": (64,)}, "expected only linear layers'"),
    ],
)
def test_what_would_change_the_answer_is_refused(folders, tmp_path, options, tensors, cause):
    files = support.write_adapter(tmp_path / "files", folders["lm"], ["q_proj"])
    config, weights = files / "adapter_config.json", files / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | options))
    shapes = {name: x.shape for name, x in load_file(weights).items()} | tensors
    save_file(
        {name: np.ones(shape, np.float32) for name, shape in shapes.items() if shape}, weights
    )
    base = load(tmp_path / ("0" * 32), folders["lm"])
    with pytest.raises(OpError, match=cause):
        read_adapter_of(base, "adapter", files)


@SLOW
def test_a_put_names_what_is_wrong_with_the_base(ops, stored, folders, tmp_path):
    def refuses(source, base, cause):
        with pytest.raises(InvalidRequestError, match=cause):
            ops.put("wrong", source, base=base)

    files = support.write_adapter(tmp_path, folders["lm"], ["q_proj"])
    ops.put("right", files, base=stored("lm"))
    about = json.loads((folders["lm"] / "tokenizer_config.json").read_text())
    own = support.write_adapter(tmp_path / "own", folders["lm"], ["q_proj"])
    (own / "tokenizer.json").symlink_to(folders["lm"] / "tokenizer.json")
    write_json(
        own / "tokenizer_config.json", about | {"chat_template": "{{ messages[0].content }}"}
    )
    ops.put("right", own, base="lm")
    messages = [{"role": "assistant", "content": "cat"}]
    lengths = [ops.tokenize(name, messages=messages)["input_ids"].size for name in ("right", "lm")]
    assert lengths[0] < lengths[1]
    refuses(files, None, "base: expected the stored model that this PEFT adapter changes")
    refuses(files, "right", "is an adapter itself")
    refuses(files, "gelu", "expected a text model")
    refuses(files, stored("cls"), "expected a linear layer that the base has")
    refuses(folders["lm"], "lm", "expected no body with it, or a PEFT folder")
    support.write_adapter(tmp_path, folders["lm"], ["q_proj"], lora_alpha=1e29)
    (tmp_path / "generation_config.json").write_text('{"temperature": 2}')
    refuses(files, "lm", "generation_config.json: expected it to be as its base has it")
    (tmp_path / "generation_config.json").unlink()
    weights = tmp_path / "adapter_model.safetensors"
    save_file({name: x * 1e20 for name, x in load_file(weights).items()}, weights)
    refuses(files, "lm", "expected finite numbers")


@SLOW
def test_an_adapter_that_has_lost_its_files_fails_no_other_request(start_server, folders, tmp_path):
    server, request = start_server("--state-dir", tmp_path / "state"), body([1, 2], 300, n=3)
    put(server, "lm", folders["lm"])
    files = support.write_adapter(tmp_path / "files", folders["lm"], ["q_proj"])
    put(server, "damaged", files, base="lm")
    reply_to(server, body([1], 0, model="damaged"))  # its weights are first read in a step
    shutil.rmtree(next(tmp_path.glob("state/**/adapter_config.json")).parent)
    assert len(server.http.get("/v1/models").raise_for_status().json()["data"]) == 2
    alone = generate(server, request)
    with ThreadPoolExecutor(1) as threads:
        beside = threads.submit(generate, server, request)
        while not beside.done():
            reply = server.http.post("/v1/completions", json=body([1], 1, model="damaged"))
            assert reply.status_code == 500
    assert beside.result() == alone
