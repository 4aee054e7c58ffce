"""Record what PaddlePaddle's CPU kernels give for the ten ops, as ports for `opserve check`.

Run it from the repository's root, with a Python that has paddlepaddle.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

TARGET = Path("tests/cli/paddle_ports.npz")

Arrays = dict[str, NDArray[Any]]
Case = tuple[str, dict[str, Any], Arrays, Arrays]  # op, attributes, inputs, outputs

random = np.random.default_rng(0)


def spread(dtype: str) -> NDArray[Any]:
    """Ordinary values, both tails, and the edges of the type."""
    edges = [0, -0.0, 1e-30, -1e-30, 1e13, -1e13, 1e30, -1e30, np.inf, -np.inf, np.nan]
    values: list[Any] = [random.normal(0, 2, 96), np.linspace(-12, 12, 128), edges]
    return np.concatenate(values).astype(dtype)


def both_ways(
    op: str, attrs: dict[str, Any], inputs: Arrays, forward: Callable[..., Any], drawn: str = ""
) -> Iterator[Case]:
    """The op and its gradient. `forward` gives `out`, and then the `drawn` output if any."""
    tensors = {name: paddle.to_tensor(x, stop_gradient=False) for name, x in inputs.items()}
    results = forward(*tensors.values())
    out = results[0] if drawn else results
    draws = {drawn: results[1].numpy()} if drawn and results[1]._is_initialized() else {}
    yield op, attrs, inputs, {"out": out.numpy(), **draws}
    if op == "dropout" and attrs["is_test"]:
        return  # Paddle keeps no mask then, and its gradient needs one
    upstream = random.normal(0, 3, out.shape).astype(out.numpy().dtype)
    wrt = [name for name in inputs if name != "prior_dist"]
    grads = paddle.grad(out, [tensors[name] for name in wrt], paddle.to_tensor(upstream))
    saved = {} if op in ("dropout", "label_smooth") else inputs
    outputs = {f"{name}_grad": grad.numpy() for name, grad in zip(wrt, grads, strict=True)}
    yield f"{op}_grad", attrs, {**saved, **draws, "out_grad": upstream}, outputs


def gelu(dtype: str, approximate: bool) -> Iterator[Case]:
    attrs, inputs = {"approximate": approximate}, {"x": spread(dtype)}
    return both_ways("gelu", attrs, inputs, lambda x: paddle.nn.functional.gelu(x, approximate))


def dropout(dtype: str, p: float, is_test: bool, mode: str) -> Iterator[Case]:
    def forward(x: Any) -> Any:
        return paddle._legacy_C_ops.dropout(
            x, "dropout_prob", p, "is_test", is_test, "dropout_implementation", mode
        )

    x = spread(dtype).reshape(5, -1) if p < 0.99 else np.full((64, 64), 1.1, dtype)
    attrs = {"p": p, "is_test": is_test, "mode": mode}
    return both_ways("dropout", attrs, {"x": x}, forward, "mask")


def rrelu(dtype: str, is_test: bool) -> Iterator[Case]:
    def forward(x: Any) -> Any:
        return paddle._legacy_C_ops.rrelu(x, "lower", 0.1, "upper", 0.3, "is_test", is_test)

    attrs = {"lower": 0.1, "upper": 0.3, "is_test": is_test}
    return both_ways("rrelu", attrs, {"x": spread(dtype)}, forward, "noise")


def label_smooth(dtype: str, epsilon: float, has_prior: bool) -> Iterator[Case]:
    def forward(label: Any, prior: Any = None) -> Any:
        return paddle.nn.functional.label_smooth(label, prior, epsilon)

    inputs = {"label": np.eye(7, dtype=dtype)[random.integers(0, 7, 9)]}
    if has_prior:
        inputs["prior_dist"] = random.dirichlet(np.ones(7), 1).astype(dtype)
    return both_ways("label_smooth", {"epsilon": epsilon}, inputs, forward)


def mul(dtype: str, x_shape: list[int], y_shape: list[int], x_rows: int) -> Iterator[Case]:
    def forward(x: Any, y: Any) -> Any:
        return paddle._legacy_C_ops.mul(x, y, "x_num_col_dims", x_rows, "y_num_col_dims", 1)

    inputs = {"x": random.normal(size=x_shape), "y": random.normal(size=y_shape)}
    inputs = {name: array.astype(dtype) for name, array in inputs.items()}
    return both_ways("mul", {"x_num_col_dims": x_rows}, inputs, forward)


def cases(dtype: str) -> Iterator[Case]:
    for flag in (False, True):
        yield from gelu(dtype, flag)
        yield from rrelu(dtype, flag)
        yield from dropout(dtype, 0.3, flag, "upscale_in_train")
        yield from dropout(dtype, 0.3, flag, "downgrade_in_infer")
        yield from label_smooth(dtype, 0.999 if flag else 0.1, flag)
    yield from dropout(dtype, 0.999, False, "upscale_in_train")
    yield from mul(dtype, [5, 64], [64, 3], 1)
    yield from mul(dtype, [2, 3, 4, 5], [20, 2, 3], 2)


def main() -> None:
    paddle.seed(0)
    arrays: dict[str, Any] = {}
    index = []
    for number, (op, attrs, inputs, outputs) in enumerate([*cases("float32"), *cases("float64")]):
        arrays |= {f"{number}/{name}": array for name, array in (inputs | outputs).items()}
        index.append({"op": op, "attrs": attrs, "inputs": list(inputs), "outputs": list(outputs)})
    document = json.dumps({"paddle": paddle.__version__, "cases": index})
    np.savez_compressed(TARGET, index=np.array(document.encode()), **arrays)
    print(f"{TARGET}: {len(index)} cases from Paddle {paddle.__version__}")


if __name__ == "__main__":
    main()
