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


def derived(
    op: str, forward: Callable[..., Any], inputs: dict[str, Any], **attrs: Any
) -> Iterator[Case]:
    """An op whose gradient takes the forward inputs. `forward` gets them in order."""
    floats = {name: array for name, array in inputs.items() if array.dtype == float}
    output = "loss" if op == "cross_entropy" else "out"

    def of_floats(*leaves: Any) -> Any:
        tensors = {name: paddle.to_tensor(array) for name, array in inputs.items()}
        return forward(*(tensors | dict(zip(floats, leaves, strict=True))).values(), **attrs)

    out, upstream, gradients = differentiate(of_floats, **floats)
    yield case(op, inputs, attrs, **{output: out})
    yield case(f"{op}_grad", {**inputs, f"{output}_grad": upstream}, attrs, **gradients)


def elementwise_cases() -> Iterator[Case]:
    x, tied = np.append(normal(3), 0), {"x": np.array([[1.0], [0]]), "y": np.array([-2.0, 0, 1])}
    for name in ("abs", "exp", "erf", "sin", "cos", "floor", "tanh", "sigmoid", "silu", "relu"):
        yield from derived(name, getattr(paddle, name, None) or getattr(functional, name), {"x": x})
    for name in ("log", "sqrt", "rsqrt"):
        yield from derived(name, getattr(paddle, name), {"x": abs(normal(3))})
    for name in ("subtract", "divide", "pow"):
        yield from derived(name, getattr(paddle, name), {"x": abs(normal(2, 1)), "y": normal(2)})
    for name in ("maximum", "minimum"):
        yield from derived(name, getattr(paddle, name), tied)
    for limits in ({"min": -1, "max": 0.5}, {"min": 0}):
        yield from derived("clip", paddle.clip, {"x": np.array([-2, -1, 0, 0.5, 3])}, **limits)
    for name in ("equal", "less_than", "less_equal", "logical_and", "logical_or"):
        yield case(name, tied, {}, out=getattr(paddle, name)(*map(paddle.to_tensor, tied.values())))
    edges = np.array([0, 2, -np.inf, np.nan])
    for name in ("logical_not", "isfinite"):
        yield case(name, {"x": edges}, {}, out=getattr(paddle, name)(paddle.to_tensor(edges)))
    yield from derived("where", paddle.where, {"condition": np.array([True, False, True]), **tied})


def axis_cases() -> Iterator[Case]:
    def select(x: Any, index: int) -> Any:
        return x[index]

    x = {"x": normal(3, 2)}
    yield from derived("select", select, x, index=-2)
    yield from derived("unsqueeze", paddle.unsqueeze, x, axis=-2)
    # Paddle gives no gradient at all for an input that a result does not depend on.
    yield from derived(
        "full_like",
        lambda x, fill_value: paddle.full_like(x, fill_value) + 0 * x,
        x,
        fill_value=0.25,
    )


def moving_cases() -> Iterator[Case]:
    x, index = {"x": normal(2, 3, 2)}, np.array([2, 0, 2])
    yield from derived("reshape", paddle.reshape, x, shape=[0, -1])
    yield from derived("transpose", paddle.transpose, x, perm=[1, 2, 0])
    limits = {"axes": [1, 2], "starts": [-1, 1], "ends": [-9, 9], "strides": [-2, 1]}
    yield from derived("slice", paddle.strided_slice, x, **limits)
    yield from derived("expand", paddle.expand, {"x": normal(2, 1)}, shape=[2, -1, 3])
    parts = {"x0": normal(2, 1), "x1": normal(2, 2)}
    yield from derived("concat", lambda *both, axis: paddle.concat(both, axis), parts, axis=-1)
    yield from derived("gather", paddle.gather, {**x, "index": index}, axis=1)
    along = {"x": normal(2, 3), "index": np.array([[2, 2], [0, 1]])}
    yield from derived("take_along_axis", paddle.take_along_axis, along, axis=1)
    yield from derived("embedding", functional.embedding, {"x": index, "weight": normal(3, 2)})
    tied = {"x": np.array([[1.0, 4, 4], [-2, -2, 3]])}
    for name in ("max", "min"):
        yield from derived(name, getattr(paddle, name), tied)
        yield from derived(name, getattr(paddle, name), tied, axis=1, keepdim=True)
    for attrs in ({"k": 1}, {"k": 2, "axis": 1, "largest": False}):
        forward, backward = derived("topk", lambda x, **a: paddle.topk(x, **a)[0], x, **attrs)
        forward["outputs"]["indices"] = paddle.topk(paddle.to_tensor(x["x"]), **attrs)[1]
        yield from (forward, backward)


def layer_norm(x: Any, weight: Any, bias: Any, epsilon: float, begin_norm_axis: int) -> Any:
    return functional.layer_norm(x, x.shape[begin_norm_axis:], weight, bias, epsilon)


def rms_norm(x: Any, weight: Any, epsilon: float) -> Any:
    """Paddle has no CPU kernel for it."""
    return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + epsilon) * weight


def conv2d(*inputs: Any, groups: int = 1, **steps: Any) -> Any:
    singular = {name.removesuffix("s"): value for name, value in steps.items()}
    return functional.conv2d(*inputs, groups=groups, **singular)


def pool2d(
    x: Any, pooling_type: str, kernel_size: Any, strides: Any = None, paddings: Any = 0
) -> Any:
    return getattr(functional, f"{pooling_type}_pool2d")(x, kernel_size, strides, paddings)


def layer_cases() -> Iterator[Case]:
    yield from derived("log_softmax", functional.log_softmax, {"x": normal(3, 2)}, axis=0)
    yield from derived("matmul", paddle.matmul, {"x": normal(3), "y": normal(2, 3, 2)})
    operands = {"x": normal(2, 3, 2), "y": normal(2, 3)}
    yield from derived("matmul", paddle.matmul, operands, transpose_x=True, transpose_y=True)
    rows = {"x": normal(2, 2, 2), "weight": normal(4), "bias": normal(4)}
    yield from derived("layer_norm", layer_norm, rows, epsilon=2**-10, begin_norm_axis=1)
    yield from derived("rms_norm", rms_norm, {"x": normal(2, 3), "weight": normal(3)}, epsilon=0.5)
    attention = functional.scaled_dot_product_attention
    heads = {"query": normal(1, 2, 4, 1), "key": normal(1, 2, 2, 1), "value": normal(1, 2, 2, 1)}
    yield from derived("attention", attention, heads, is_causal=True)
    head = {"query": normal(1, 2, 1, 4), "key": normal(1, 2, 1, 4), "value": normal(1, 2, 1, 4)}
    for mask in (normal(1, 1, 2, 2), np.array([[[[True, True], [False, True]]]])):
        yield from derived("attention", attention, {**head, "mask": mask})
    logits = {"input": normal(3, 4), "label": np.array([3, 1, 0])}
    for attrs in (
        {"ignore_index": 1},
        {"label_smoothing": 0.25, "reduction": "sum"},
        {"reduction": "none"},
    ):
        yield from derived("cross_entropy", functional.cross_entropy, logits, **attrs)
    filtered = {"x": normal(1, 2, 3, 4), "weight": normal(2, 1, 2, 2), "bias": normal(2)}
    steps = {"strides": [2, 1], "paddings": [1, 0], "dilations": [1, 2]}
    yield from derived("conv2d", conv2d, filtered, groups=2, **steps)
    image = {"x": normal(1, 1, 3, 4)}
    for kind in ("max", "avg"):
        yield from derived("pool2d", pool2d, image, pooling_type=kind, kernel_size=2)
        # Paddle's gradient has 1/count in float32, so each count here is a power of two.
        window = {"kernel_size": [2, 4], "strides": [1, 2], "paddings": [1, 2]}
        yield from derived("pool2d", pool2d, image, pooling_type=kind, **window)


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

    def write_cases(name: str, cases: list[Case]) -> None:
        lines = ",\n".join(map(as_json, cases))
        (DATA / name).write_text(f'{header}"cases": [\n{lines}\n]}}\n')

    write_cases("paddle_ops.json", [*main_cases(), *training_op_cases()])
    fields = ",\n".join(f'"{name}": {as_json(value)}' for name, value in training_run().items())
    (DATA / "paddle_training.json").write_text(f"{header}{fields}\n}}\n")
    write_cases(
        "paddle_model_ops.json",
        [*elementwise_cases(), *moving_cases(), *layer_cases(), *axis_cases()],
    )


if __name__ == "__main__":
    main()
