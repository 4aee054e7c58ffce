"""Record small results from PaddlePaddle, which the tests hold opserve to.

In an environment with `paddlepaddle`, from the repository root: python -m scripts.record_paddle

Everything is float64. Paddle rounds attributes to float32, so these, and ε/K, are exact in it.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.nn import functional

from tests.ops import philox

DATA = Path(__file__).resolve().parent.parent / "tests/ops/data"
ADAMW = {"beta1": 7 / 8, "beta2": 63 / 64, "epsilon": 2**-20, "weight_decay": 1 / 16}
LEARNING_RATE = 1 / 32
TRAINING = {"steps": 12, "seed": 2**40 + 7, "p": 0.25, "lower": 0.125, "upper": 0.375}
SMOOTHING = 0.125

Case = dict[str, Any]
rng = np.random.default_rng(0)


def normal(*shape: int) -> Any:
    return rng.normal(0, 1.5, shape).round(2)


def case(op: str, inputs: dict[str, Any], attrs: dict[str, Any], **outputs: Any) -> Case:
    return {"op": op, "inputs": inputs, "attrs": attrs, "outputs": outputs}


def differentiate(forward: Callable[..., Any], **inputs: Any) -> tuple[Any, Any, dict[str, Any]]:
    """The result, a random upstream gradient, and Paddle's gradient for each input."""
    leaves = {name: paddle.to_tensor(value, stop_gradient=False) for name, value in inputs.items()}
    out = forward(*leaves.values())
    upstream = np.asarray(normal(*out.shape), out.numpy().dtype)
    gradients = paddle.grad(out, list(leaves.values()), paddle.to_tensor(upstream))
    named = {f"{name}_grad": g.numpy() for name, g in zip(leaves, gradients, strict=True)}
    return out.numpy(), upstream, named


def pair(
    op: str, forward: Callable[..., Any], inputs: dict[str, Any], saved: str, **attrs: Any
) -> Iterator[Case]:
    """An op and its gradient, which reads the forward values named in `saved`."""
    out, upstream, gradients = differentiate(lambda *leaves: forward(*leaves, **attrs), **inputs)
    yield case(op, inputs, attrs, out=out)
    reads = {name: {**inputs, "out": out}[name] for name in saved.split()}
    yield case(f"{op}_grad", {**reads, "out_grad": upstream}, attrs, **gradients)


def dropout_cases(x: Any, **attrs: Any) -> Iterator[Case]:
    """Paddle draws its own mask, so the forward result is recorded with it."""
    options = {name: value for name, value in attrs.items() if name != "is_test"}
    training = not attrs["is_test"]
    out, upstream, gradients = differentiate(
        lambda leaf: functional.dropout(leaf, training=training, **options), x=x
    )
    mask = (out != 0).astype("uint8")
    yield case("dropout", {"x": x}, attrs, out=out, mask=mask)
    yield case("dropout_grad", {"mask": mask, "out_grad": upstream}, attrs, **gradients)


def rrelu_cases(x: Any, lower: float, upper: float, is_test: bool) -> Iterator[Case]:
    out, upstream, gradients = differentiate(
        lambda leaf: functional.rrelu(leaf, lower, upper, training=not is_test), x=x
    )
    attrs, noise = {"lower": lower, "upper": upper, "is_test": is_test}, out / x
    if is_test or lower == upper:
        yield case("rrelu", {"x": x}, attrs, out=out, noise=noise)
    yield case("rrelu_grad", {"x": x, "noise": noise, "out_grad": upstream}, attrs, **gradients)


def legacy_mul(x: Any, y: Any, **attrs: int) -> Any:
    return paddle._legacy_C_ops.mul(x, y, *(item for entry in attrs.items() for item in entry))


def main_cases() -> Iterator[Case]:
    x = normal(3, 4)
    for approximate in (False, True):
        yield from pair("gelu", functional.gelu, {"x": x}, "x", approximate=approximate)
    for is_test in (False, True):
        for mode in ("upscale_in_train", "downscale_in_infer"):
            yield from dropout_cases(normal(5, 8), p=0.25, mode=mode, is_test=is_test)
        yield from rrelu_cases(x, 0.125, 0.75, is_test)
    yield from rrelu_cases(x, 0.25, 0.25, is_test=False)
    yield from pair("label_smooth", functional.label_smooth, {"label": x}, "", epsilon=0.25)
    prior = abs(normal(1, 4))
    smooth = functional.label_smooth(paddle.to_tensor(x), paddle.to_tensor(prior), 0.25)
    yield case("label_smooth", {"label": x, "prior_dist": prior}, {"epsilon": 0.25}, out=smooth)
    yield from pair("mul", legacy_mul, {"x": x, "y": normal(4, 2)}, "x y")
    operands = {"x": normal(2, 2, 6), "y": normal(2, 3, 2, 1)}
    yield from pair("mul", legacy_mul, operands, "x y", x_num_col_dims=2, y_num_col_dims=2)


def cross_entropy_cases(logits: Any) -> Iterator[Case]:
    label = rng.dirichlet(np.ones(logits.shape[-1]), logits.shape[:-1])

    def both(leaf: Any) -> Any:
        soft = paddle.to_tensor(label)
        return paddle._C_ops.cross_entropy_with_softmax(leaf, soft, True, True, True, -100, -1)

    softmax = both(paddle.to_tensor(logits))[0]
    loss, upstream, gradients = differentiate(lambda leaf: both(leaf)[1], input=logits)
    op = "cross_entropy_with_softmax"
    yield case(op, {"input": logits, "label": label}, {}, softmax=softmax, loss=loss)
    saved = {"label": label, "softmax": softmax, "loss_grad": upstream}
    yield case(f"{op}_grad", saved, {}, **gradients)


def parameter(value: Any) -> Any:
    start = paddle.nn.initializer.Assign(value)
    return paddle.create_parameter(value.shape, "float64", default_initializer=start)


def optimizer_cases() -> Iterator[Case]:
    param = parameter(normal(5))

    def take_step(optimizer: Any) -> dict[str, Any]:
        inputs = {"param": param.numpy(), "grad": normal(5)}
        (param * paddle.to_tensor(inputs["grad"])).sum().backward()
        optimizer.step()
        optimizer.clear_grad()
        return inputs

    rate = {"learning_rate": LEARNING_RATE}
    inputs = take_step(paddle.optimizer.SGD(parameters=[param], **rate))
    yield case("sgd", inputs, rate, param_out=param.numpy())
    adamw = paddle.optimizer.AdamW(parameters=[param], **rate, **ADAMW)
    moments = {"moment1": np.zeros(5), "moment2": np.zeros(5)}
    for step in (1, 2, 3):
        inputs = take_step(adamw) | moments
        moments = {name: adamw._get_accumulator(name, param).numpy() for name in moments}
        outputs = {f"{name}_out": moment for name, moment in moments.items()}
        yield case(
            "adamw", inputs, {**rate, **ADAMW, "step": step}, param_out=param.numpy(), **outputs
        )


def training_op_cases() -> Iterator[Case]:
    x = normal(2, 3, 2)
    for name in ("add", "multiply"):
        operands = {"x": normal(2, 1, 3), "y": normal(2, 1)}
        yield from pair(name, getattr(paddle, name), operands, "x y")
    yield from pair("scale", paddle.scale, {"x": x}, "", scale=-1.5, bias=0.25)
    for name in ("sum", "mean"):
        for axis, keepdim in ((None, False), ([], False), (-2, False), ([0, 2], True)):
            yield from pair(name, getattr(paddle, name), {"x": x}, "x", axis=axis, keepdim=keepdim)
    for along in (-1, 1):
        yield from pair("softmax", functional.softmax, {"x": x}, "out", axis=along)
        yield case("argmax", {"x": x}, {"axis": along}, out=paddle.to_tensor(x).argmax(along))
    yield from pair("cast", paddle.cast, {"x": x}, "x", dtype="float32")
    indices = np.array([[2, 0], [1, 2]])
    rows = functional.one_hot(paddle.to_tensor(indices), 3)
    yield case("one_hot", {"x": indices}, {"num_classes": 3}, out=rows)
    yield from cross_entropy_cases(normal(3, 4))
    yield from optimizer_cases()


def training_run() -> dict[str, Any]:
    """An MLP, given the masks and noise that opserve draws with the step as the offset."""
    x, classes = normal(8, 5), rng.integers(0, 4, 8)
    shapes = {"w1": (5, 7), "b1": (7,), "w2": (7, 6), "b2": (6,), "w3": (6, 4)}
    initial = {name: normal(*shape) / 4 for name, shape in shapes.items()}
    w = {name: parameter(value) for name, value in initial.items()}
    adamw = paddle.optimizer.AdamW(LEARNING_RATE, parameters=list(w.values()), **ADAMW)
    rows = functional.one_hot(paddle.to_tensor(classes), 4).astype("float64")
    label = functional.label_smooth(rows, epsilon=SMOOTHING)
    p, lower, upper = (TRAINING[name] for name in ("p", "lower", "upper"))

    def draw(like: Any, step: int, stream: int) -> Any:
        u = philox.uniforms(like.numpy().size, int(TRAINING["seed"]), step, stream)
        return paddle.to_tensor(np.reshape(u, like.shape))

    losses = []
    for step in range(1, int(TRAINING["steps"]) + 1):
        hidden = functional.gelu(paddle.to_tensor(x) @ w["w1"] + w["b1"])
        hidden = hidden * (draw(hidden, step, philox.DROPOUT) >= p).astype("float64") / (1 - p)
        hidden = hidden @ w["w2"] + w["b2"]
        slope = lower + (upper - lower) * draw(hidden, step, philox.RRELU)
        hidden = paddle.where(hidden < 0, hidden * slope, hidden)
        loss = functional.cross_entropy(hidden @ w["w3"], label, soft_label=True)
        loss.backward()
        adamw.step()
        adamw.clear_grad()
        losses.append(loss.item())
    settings = {"adamw": {"learning_rate": LEARNING_RATE, **ADAMW}, "smoothing": SMOOTHING}
    data = {"x": x, "classes": classes, "initial": initial, "final": w, "losses": losses}
    return {**TRAINING, **settings, **data}


def as_json(value: object) -> str:
    return json.dumps(value, default=lambda tensor: np.asarray(tensor).tolist())


def main() -> None:
    paddle.seed(0)
    paddle.set_default_dtype("float64")
    header = f'{{"paddle": "{paddle.__version__}",\n'
    cases = ",\n".join(map(as_json, [*main_cases(), *training_op_cases()]))
    (DATA / "paddle_ops.json").write_text(f'{header}"cases": [\n{cases}\n]}}\n')
    fields = ",\n".join(f'"{name}": {as_json(value)}' for name, value in training_run().items())
    (DATA / "paddle_training.json").write_text(f"{header}{fields}\n}}\n")


if __name__ == "__main__":
    main()
