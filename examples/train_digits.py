"""Train an MLP on scikit-learn's digits, with one request for each step and no framework here.

The images are E. Alpaydin and C. Kaynak's, from the UCI Machine Learning Repository. Start a
service first, or set OPSERVE_URL. The loss is drawn in loss.png.
"""

from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

from opserve_client import Client, Graph, Value

WIDTHS = (64, 256, 128, 10)
STEPS, BATCH, PEAK_RATE = 600, 64, 5e-3


def initial_weights(random: np.random.Generator) -> dict[str, NDArray[Any]]:
    weights = {}
    for layer, (rows, columns) in enumerate(pairwise(WIDTHS)):
        weights[f"w{layer}"] = random.standard_normal((rows, columns), np.float32) / rows**0.5
        weights[f"b{layer}"] = np.zeros(columns, np.float32)
    return weights


def logits(graph: Graph, *, is_test: bool) -> Value:
    def dense(x: Value, layer: int) -> Value:
        return graph.add(graph.mul(x, graph.stored(f"w{layer}")), graph.stored(f"b{layer}"))

    stream = 0 if is_test else graph.attr("step")  # a new mask on each step, from one seed
    hidden = graph.gelu(dense(graph.input("images"), 0))
    hidden = graph.dropout(hidden, p=0.2, is_test=is_test, seed=1, offset=stream).out
    hidden = graph.rrelu(dense(hidden, 1), is_test=is_test, seed=1, offset=stream).out
    return dense(hidden, 2)


def training_step(names: list[str]) -> Graph:
    graph = Graph()
    targets = graph.label_smooth(graph.one_hot(graph.input("digits"), num_classes=10), epsilon=0.1)
    loss = graph.mean(graph.cross_entropy_with_softmax(logits(graph, is_test=False), targets).loss)
    graph.output(loss=loss)
    rate, step = graph.attr("rate"), graph.attr("step")
    for name, gradient in zip(names, graph.gradients(loss, map(graph.stored, names)), strict=True):
        state = [name, f"{name}.moment1", f"{name}.moment2"]
        weight, *moments = map(graph.stored, state)
        updated = graph.adamw(weight, gradient, *moments, learning_rate=rate, step=step)
        for kept, value in zip(state, updated, strict=True):
            graph.keep(kept, value)
    return graph


def plot(losses: list[float], accuracy: float) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(losses) + 1), losses, linewidth=1)
    axes.set(xlabel="step", ylabel="training loss", title=f"Digits: {accuracy:.1%} held out")
    figure.savefig("loss.png", dpi=120)


def main() -> None:
    images, digits = load_digits(return_X_y=True)
    train_images, test_images, train_digits, test_digits = train_test_split(
        images.astype(np.float32) / 16, digits, test_size=0.25, stratify=digits, random_state=0
    )
    random = np.random.default_rng(0)
    weights = initial_weights(random)
    train, predict = training_step(list(weights)), Graph()
    predict.output(digits=predict.argmax(logits(predict, is_test=True)))

    losses = []
    with Client() as ops, ops.workspace() as model:
        model.update(weights)
        model.update({f"{name}.moment{n}": 0 * w for name, w in weights.items() for n in (1, 2)})
        for step in (progress := trange(1, STEPS + 1, unit="step")):
            rows = random.choice(len(train_images), BATCH, replace=False)
            batch = {"images": train_images[rows], "digits": train_digits[rows]}
            reply = model.run(train, batch, {"rate": PEAK_RATE * (1 - step / STEPS), "step": step})
            losses.append(float(reply.outputs["loss"]))
            progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
        predicted = model.run(predict, {"images": test_images}).outputs["digits"]

    accuracy = float(np.mean(predicted == test_digits))
    plot(losses, accuracy)
    print(f"{accuracy:.1%} right on {len(test_digits)} held-out images; the loss is in loss.png")


if __name__ == "__main__":
    main()
