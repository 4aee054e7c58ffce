"""Teach SmolLM2 to answer in one short sentence, from nothing but a reward for its own samples.

Each round samples answers through /v1, trains an adapter towards those that scored above the others
to the same question, and publishes it for the next round. It downloads
HuggingFaceTB/SmolLM2-135M-Instruct (Apache-2.0). The argument is the number of rounds."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from opserve_client import Client, Generation, Graph, Trainer, Value, pack

ROUNDS, QUESTIONS, SAMPLES, MOST_TOKENS = int([*sys.argv, "8"][1]), 2, 6, 24
WORDS = "rain glass bread music iron sleep salt fire paper wind ink sand"
HELD_OUT = ["snow", "honey", "coal", "wool"]


def ask(model: str, word: str, seed: int) -> Generation:
    question = [{"role": "user", "content": f"What is {word}? Answer in one short sentence."}]
    return ops.generate(model, messages=question, n=SAMPLES, max_tokens=MOST_TOKENS, seed=seed)


def rewards(word: str, answers: Generation) -> np.ndarray:
    """Half for starting as in "Rain is", and half for ending in time with a full stop."""
    starts = [choice.text.lower().startswith(f"{word} is ") for choice in answers.choices]
    ends = [c.finish_reason == "stop" and c.text.endswith(".") for c in answers.choices]
    return np.asarray(np.mean([starts, ends], axis=0))


def loss(g: Graph) -> Value:
    tokens = {name: g.input(name) for name in ("input_ids", "offsets")}
    logprobs, mask = g.call("smol", tokens)["logprobs"], g.input("mask")
    g.output(logprobs=logprobs)
    return -g.sum(logprobs * mask * g.input("advantage")) / g.sum(mask)


def batch_of(groups: list[Generation], scores: np.ndarray) -> dict[str, np.ndarray]:
    shape = len(groups) * SAMPLES, max(len(each.prompt_token_ids) for each in groups) + MOST_TOKENS
    ids, (real, mask, advantage) = np.zeros(shape, int), np.zeros((3, *shape), np.float32)
    for number, answers in enumerate(groups):
        prompt = answers.prompt_token_ids
        for row, choice in enumerate(answers.choices, number * SAMPLES):
            end = len(prompt) + len(choice.token_ids)
            ids[row, :end], real[row, :end] = prompt + choice.token_ids, 1
            mask[row, len(prompt) : end] = 1
            advantage[row] = scores[number, row % SAMPLES] - scores[number].mean()
    return pack({"input_ids": ids, "attention_mask": real, "mask": mask, "advantage": advantage})


def sample(model: str, words: list[str], seed: int) -> tuple[list[Generation], np.ndarray]:
    groups = list(threads.map(lambda word: ask(model, word, seed), words))
    return groups, np.array(list(map(rewards, words, groups)))


with Client(timeout=600) as ops, ops.workspace() as space, ThreadPoolExecutor() as threads:
    ops.put("smol", "HuggingFaceTB/SmolLM2-135M-Instruct")
    trainer = Trainer(ops, space, loss, lora="all-linear", learning_rate=1e-3)
    model, random = "smol", np.random.default_rng(0)
    print(f"held-out reward before: {sample(model, HELD_OUT, 0)[1].mean():.2f}")
    for number in range(1, ROUNDS + 1):
        words = random.choice(WORDS.split(), QUESTIONS, replace=False).tolist()
        groups, scores = sample(model, words, number)
        step = trainer.step(batch := batch_of(groups, scores))
        assert step.reply is not None
        sampled = np.array([x for g in groups for c in g.choices for x in c.logprobs], "float32")
        assert step.reply.outputs["logprobs"][batch["mask"] > 0].tobytes() == sampled.tobytes()
        model = trainer.publish("brief")["name"]
        print(f"round {number}: reward {scores.mean():.2f}; {len(sampled)} logprobs are bit-equal")
    groups, scores = sample(model, HELD_OUT, 0)
    print(f"held-out reward after: {scores.mean():.2f}, as in {groups[0].text!r}")
