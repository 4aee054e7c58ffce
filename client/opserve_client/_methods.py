"""One typed method for each op. Written by scripts/generate.py from the ops."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, Generic, Literal, NamedTuple, Never, TypeVar, cast

from opserve_client._types import Attr, TensorLike, Value
from opserve_client.wire.message import Array

T = TypeVar("T")
In = TypeVar("In")
Late = TypeVar("Late")
One = TypeVar("One")
DropoutResultT = TypeVar("DropoutResultT")
RreluResultT = TypeVar("RreluResultT")
MulGradResultT = TypeVar("MulGradResultT")
AdamwResultT = TypeVar("AdamwResultT")
AddGradResultT = TypeVar("AddGradResultT")
CrossEntropyWithSoftmaxResultT = TypeVar("CrossEntropyWithSoftmaxResultT")
MultiplyGradResultT = TypeVar("MultiplyGradResultT")


class Outputs(NamedTuple):
    names: tuple[str, ...]
    record: Callable[..., Any] | None = None

    def gather(self, by_name: Mapping[str, Any]) -> Any:
        values = [by_name[name] for name in self.names]
        return self.record(*values) if self.record else values[0]


class DropoutResult(NamedTuple, Generic[T]):
    out: T
    mask: T


class RreluResult(NamedTuple, Generic[T]):
    out: T
    noise: T


class MulGradResult(NamedTuple, Generic[T]):
    x_grad: T
    y_grad: T


class AdamwResult(NamedTuple, Generic[T]):
    param_out: T
    moment1_out: T
    moment2_out: T


class AddGradResult(NamedTuple, Generic[T]):
    x_grad: T
    y_grad: T


class CrossEntropyWithSoftmaxResult(NamedTuple, Generic[T]):
    softmax: T
    loss: T


class MultiplyGradResult(NamedTuple, Generic[T]):
    x_grad: T
    y_grad: T


class _Methods(
    Generic[
        In,
        Late,
        One,
        DropoutResultT,
        RreluResultT,
        MulGradResultT,
        AdamwResultT,
        AddGradResultT,
        CrossEntropyWithSoftmaxResultT,
        MultiplyGradResultT,
    ]
):
    def _apply(
        self, op: str, inputs: Mapping[str, Any], attrs: Mapping[str, Any], outputs: Outputs
    ) -> Any:
        raise NotImplementedError

    def gelu(self, x: In, *, approximate: bool | Late = False) -> One:
        """The Gaussian error linear unit.

        out = x·Φ(x), where Φ is the normal CDF. With `approximate`, out = ½x(1 + tanh u), where u
        = √(2/π)(x + 0.044715x³). gelu(-∞) = 0 and gelu(∞) = ∞. Only NaN gives NaN.
        """
        inputs = {"x": x}
        attrs = {"approximate": approximate}
        outputs = Outputs(("out",))
        return cast(One, self._apply("gelu", inputs, attrs, outputs))

    def gelu_grad(self, x: In, out_grad: In, *, approximate: bool | Late = False) -> One:
        """The gradient of gelu.

        x_grad = out_grad·gelu'(x), in the form that `approximate` selects. The derivative is 0 at
        -∞ and 1 at ∞.
        """
        inputs = {"x": x, "out_grad": out_grad}
        attrs = {"approximate": approximate}
        outputs = Outputs(("x_grad",))
        return cast(One, self._apply("gelu_grad", inputs, attrs, outputs))

    def dropout(
        self,
        x: In,
        *,
        p: float | Late = 0.5,
        is_test: bool | Late = False,
        mode: Literal["upscale_in_train", "downscale_in_infer"] | Late = "upscale_in_train",
        axis: int | Sequence[int] | Late | None = None,
        seed: int | Late | None = None,
        offset: int | Late = 0,
    ) -> DropoutResultT:
        """Zero elements at random.

        `mask` is uint8, and 1 where kept. `upscale_in_train` gives x/(1 - p) where kept, and x
        with `is_test`. `downscale_in_infer` gives x where kept, and x·(1 - p) with `is_test`. A
        dropped element is exactly 0, even if it was ∞ or NaN. With `is_test` the mask is all ones.
        With `axis` the mask has size 1 on the other axes.
        """
        inputs = {"x": x}
        attrs = {
            "p": p,
            "is_test": is_test,
            "mode": mode,
            "axis": axis,
            "seed": seed,
            "offset": offset,
        }
        outputs = Outputs(("out", "mask"), DropoutResult)
        return cast(DropoutResultT, self._apply("dropout", inputs, attrs, outputs))

    def dropout_grad(
        self,
        mask: In | None = None,
        out_grad: In | None = None,
        *,
        p: float | Late = 0.5,
        is_test: bool | Late = False,
        mode: Literal["upscale_in_train", "downscale_in_infer"] | Late = "upscale_in_train",
        axis: int | Sequence[int] | Late | None = None,
        seed: int | Late | None = None,
        offset: int | Late = 0,
    ) -> One:
        """The gradient of dropout.

        x_grad = out_grad·mask, scaled as the forward op scales. It multiplies, so an overflowed
        gradient stays visible as NaN. Any non-zero in `mask` counts as 1, and each of its sizes is
        out_grad's or 1. With `is_test` the mask is not used, and may be left out.
        """
        inputs = {"mask": mask, "out_grad": out_grad}
        attrs = {
            "p": p,
            "is_test": is_test,
            "mode": mode,
            "axis": axis,
            "seed": seed,
            "offset": offset,
        }
        outputs = Outputs(("x_grad",))
        return cast(One, self._apply("dropout_grad", inputs, attrs, outputs))

    def rrelu(
        self,
        x: In,
        *,
        lower: float | Late = 0.125,
        upper: float | Late = 0.3333333333333333,
        is_test: bool | Late = False,
        seed: int | Late | None = None,
        offset: int | Late = 0,
    ) -> RreluResultT:
        """A leaky ReLU with a random slope.

        out = x·noise. Where x < 0, noise is uniform between `lower` and `upper`, or their mean
        with `is_test`; elsewhere it is 1. The noise is rounded to the tensor's dtype before it is
        used.
        """
        inputs = {"x": x}
        attrs = {"lower": lower, "upper": upper, "is_test": is_test, "seed": seed, "offset": offset}
        outputs = Outputs(("out", "noise"), RreluResult)
        return cast(RreluResultT, self._apply("rrelu", inputs, attrs, outputs))

    def rrelu_grad(
        self,
        x: In,
        noise: In,
        out_grad: In,
        *,
        lower: float | Late = 0.125,
        upper: float | Late = 0.3333333333333333,
        is_test: bool | Late = False,
        seed: int | Late | None = None,
        offset: int | Late = 0,
    ) -> One:
        """The gradient of rrelu.

        x_grad = out_grad where x > 0, and noise·out_grad elsewhere.
        """
        inputs = {"x": x, "noise": noise, "out_grad": out_grad}
        attrs = {"lower": lower, "upper": upper, "is_test": is_test, "seed": seed, "offset": offset}
        outputs = Outputs(("x_grad",))
        return cast(One, self._apply("rrelu_grad", inputs, attrs, outputs))

    def label_smooth(
        self, label: In, prior_dist: In | None = None, *, epsilon: float | Late = 0.1
    ) -> One:
        """Blend labels with a prior.

        out = (1 - ε)·label + ε/K, where K is the last size, or (1 - ε)·label + ε·prior_dist.
        `prior_dist` has the shape [K] or [1, K], and is not normalised.
        """
        inputs = {"label": label, "prior_dist": prior_dist}
        attrs = {"epsilon": epsilon}
        outputs = Outputs(("out",))
        return cast(One, self._apply("label_smooth", inputs, attrs, outputs))

    def label_smooth_grad(self, out_grad: In, *, epsilon: float | Late = 0.1) -> One:
        """The gradient of label_smooth with respect to the label.

        label_grad = (1 - ε)·out_grad.
        """
        inputs = {"out_grad": out_grad}
        attrs = {"epsilon": epsilon}
        outputs = Outputs(("label_grad",))
        return cast(One, self._apply("label_smooth_grad", inputs, attrs, outputs))

    def mul(
        self, x: In, y: In, *, x_num_col_dims: int | Late = 1, y_num_col_dims: int | Late = 1
    ) -> One:
        """A matrix product.

        x is read as a matrix of its first `x_num_col_dims` axes by the rest, and y likewise. out =
        x·y has the shape x.shape[:x_num_col_dims] + y.shape[y_num_col_dims:]. An inner size of 0
        gives zeros.
        """
        inputs = {"x": x, "y": y}
        attrs = {"x_num_col_dims": x_num_col_dims, "y_num_col_dims": y_num_col_dims}
        outputs = Outputs(("out",))
        return cast(One, self._apply("mul", inputs, attrs, outputs))

    def mul_grad(
        self,
        x: In,
        y: In,
        out_grad: In,
        *,
        x_num_col_dims: int | Late = 1,
        y_num_col_dims: int | Late = 1,
    ) -> MulGradResultT:
        """The gradients of mul.

        x_grad = out_grad·yᵀ and y_grad = xᵀ·out_grad, in the inputs' shapes. `out_grad` has out's
        shape, or is flattened to a matrix. A gradient that is not asked for is not computed.
        """
        inputs = {"x": x, "y": y, "out_grad": out_grad}
        attrs = {"x_num_col_dims": x_num_col_dims, "y_num_col_dims": y_num_col_dims}
        outputs = Outputs(("x_grad", "y_grad"), MulGradResult)
        return cast(MulGradResultT, self._apply("mul_grad", inputs, attrs, outputs))

    def adamw(
        self,
        param: In,
        grad: In,
        moment1: In,
        moment2: In,
        *,
        learning_rate: float | Late,
        step: int | Late,
        beta1: float | Late = 0.9,
        beta2: float | Late = 0.999,
        epsilon: float | Late = 1e-08,
        weight_decay: float | Late = 0.01,
    ) -> AdamwResultT:
        """One step of Adam with decoupled weight decay.

        m = β₁·moment1 + (1 - β₁)·grad and v = β₂·moment2 + (1 - β₂)·grad². param_out = (1 -
        learning_rate·weight_decay)·param - learning_rate·m/(1 - β₁ᵗ)/(√(v/(1 - β₂ᵗ)) + epsilon).
        It takes float32 and float64 only, since 16-bit moments underflow.
        """
        inputs = {"param": param, "grad": grad, "moment1": moment1, "moment2": moment2}
        attrs = {
            "learning_rate": learning_rate,
            "step": step,
            "beta1": beta1,
            "beta2": beta2,
            "epsilon": epsilon,
            "weight_decay": weight_decay,
        }
        outputs = Outputs(("param_out", "moment1_out", "moment2_out"), AdamwResult)
        return cast(AdamwResultT, self._apply("adamw", inputs, attrs, outputs))

    def add(self, x: In, y: In) -> One:
        """Add elementwise.

        out = x + y, with NumPy's broadcasting.
        """
        inputs = {"x": x, "y": y}
        attrs: dict[str, Any] = {}
        outputs = Outputs(("out",))
        return cast(One, self._apply("add", inputs, attrs, outputs))

    def add_grad(self, x: In, y: In, out_grad: In) -> AddGradResultT:
        """The gradients of add.

        x_grad = y_grad = out_grad, each summed over the axes along which that input was broadcast.
        """
        inputs = {"x": x, "y": y, "out_grad": out_grad}
        attrs: dict[str, Any] = {}
        outputs = Outputs(("x_grad", "y_grad"), AddGradResult)
        return cast(AddGradResultT, self._apply("add_grad", inputs, attrs, outputs))

    def argmax(self, x: In, *, axis: int | Late = -1) -> One:
        """Find the largest element.

        out = the int64 index of the first maximum along `axis`. NaN counts as the maximum.
        """
        inputs = {"x": x}
        attrs = {"axis": axis}
        outputs = Outputs(("out",))
        return cast(One, self._apply("argmax", inputs, attrs, outputs))

    def cast(
        self, x: In, *, dtype: Literal["float16", "bfloat16", "float32", "float64"] | Late
    ) -> One:
        """Convert to a float type.

        out = x, rounded once to nearest even. x may also hold integers or booleans.
        """
        inputs = {"x": x}
        attrs = {"dtype": dtype}
        outputs = Outputs(("out",))
        return cast(One, self._apply("cast", inputs, attrs, outputs))

    def cast_grad(
        self,
        x: In,
        out_grad: In,
        *,
        dtype: Literal["float16", "bfloat16", "float32", "float64"] | Late | None = None,
    ) -> One:
        """The gradient of cast.

        x_grad = out_grad, converted to the dtype of x.
        """
        inputs = {"x": x, "out_grad": out_grad}
        attrs = {"dtype": dtype}
        outputs = Outputs(("x_grad",))
        return cast(One, self._apply("cast_grad", inputs, attrs, outputs))

    def cross_entropy_with_softmax(self, input: In, label: In) -> CrossEntropyWithSoftmaxResultT:
        """The cross entropy of logits against soft labels.

        loss = -Σlabel·log softmax(input) over the last axis, which it keeps with size 1. Labels
        need not sum to 1, the loss is not clipped, and 0·log 0 is 0.
        """
        inputs = {"input": input, "label": label}
        attrs: dict[str, Any] = {}
        outputs = Outputs(("softmax", "loss"), CrossEntropyWithSoftmaxResult)
        return cast(
            CrossEntropyWithSoftmaxResultT,
            self._apply("cross_entropy_with_softmax", inputs, attrs, outputs),
        )

    def cross_entropy_with_softmax_grad(self, label: In, softmax: In, loss_grad: In) -> One:
        """The gradient of the cross entropy with respect to the logits.

        input_grad = loss_grad·(softmax·Σlabel - label).
        """
        inputs = {"label": label, "softmax": softmax, "loss_grad": loss_grad}
        attrs: dict[str, Any] = {}
        outputs = Outputs(("input_grad",))
        return cast(One, self._apply("cross_entropy_with_softmax_grad", inputs, attrs, outputs))

    def mean(
        self, x: In, *, axis: int | Sequence[int] | Late | None = None, keepdim: bool | Late = False
    ) -> One:
        """Average over axes.

        out = Σx/n over `axis`, accumulated in float64. The mean of nothing is NaN.
        """
        inputs = {"x": x}
        attrs = {"axis": axis, "keepdim": keepdim}
        outputs = Outputs(("out",))
        return cast(One, self._apply("mean", inputs, attrs, outputs))

    def mean_grad(
        self,
        x: In,
        out_grad: In,
        *,
        axis: int | Sequence[int] | Late | None = None,
        keepdim: bool | Late = False,
    ) -> One:
        """The gradient of mean.

        x_grad = out_grad/n, repeated along `axis` to the shape of x.
        """
        inputs = {"x": x, "out_grad": out_grad}
        attrs = {"axis": axis, "keepdim": keepdim}
        outputs = Outputs(("x_grad",))
        return cast(One, self._apply("mean_grad", inputs, attrs, outputs))

    def multiply(self, x: In, y: In) -> One:
        """Multiply elementwise.

        out = x·y, with NumPy's broadcasting.
        """
        inputs = {"x": x, "y": y}
        attrs: dict[str, Any] = {}
        outputs = Outputs(("out",))
        return cast(One, self._apply("multiply", inputs, attrs, outputs))

    def multiply_grad(self, x: In, y: In, out_grad: In) -> MultiplyGradResultT:
        """The gradients of multiply.

        x_grad = out_grad·y and y_grad = out_grad·x, each summed over the axes along which that
        input was broadcast.
        """
        inputs = {"x": x, "y": y, "out_grad": out_grad}
        attrs: dict[str, Any] = {}
        outputs = Outputs(("x_grad", "y_grad"), MultiplyGradResult)
        return cast(MultiplyGradResultT, self._apply("multiply_grad", inputs, attrs, outputs))

    def one_hot(
        self,
        x: In,
        *,
        num_classes: int | Late,
        dtype: Literal["float16", "bfloat16", "float32", "float64"] | Late = "float32",
    ) -> One:
        """Turn class indices into rows of zeros with a single 1.

        out[..., k] = 1 where x = k, and 0 elsewhere. An index outside [0, `num_classes`) is
        refused.
        """
        inputs = {"x": x}
        attrs = {"num_classes": num_classes, "dtype": dtype}
        outputs = Outputs(("out",))
        return cast(One, self._apply("one_hot", inputs, attrs, outputs))

    def scale(self, x: In, *, scale: float | Late = 1.0, bias: float | Late = 0.0) -> One:
        """Scale and shift.

        out = scale·x + bias.
        """
        inputs = {"x": x}
        attrs = {"scale": scale, "bias": bias}
        outputs = Outputs(("out",))
        return cast(One, self._apply("scale", inputs, attrs, outputs))

    def scale_grad(
        self, out_grad: In, *, scale: float | Late = 1.0, bias: float | Late = 0.0
    ) -> One:
        """The gradient of scale.

        x_grad = scale·out_grad.
        """
        inputs = {"out_grad": out_grad}
        attrs = {"scale": scale, "bias": bias}
        outputs = Outputs(("x_grad",))
        return cast(One, self._apply("scale_grad", inputs, attrs, outputs))

    def sgd(self, param: In, grad: In, *, learning_rate: float | Late) -> One:
        """One step of gradient descent.

        param_out = param - learning_rate·grad.
        """
        inputs = {"param": param, "grad": grad}
        attrs = {"learning_rate": learning_rate}
        outputs = Outputs(("param_out",))
        return cast(One, self._apply("sgd", inputs, attrs, outputs))

    def softmax(self, x: In, *, axis: int | Late = -1) -> One:
        """Turn logits into probabilities.

        out = exp(x)/Σexp(x) along `axis`. It is finite for any finite logits.
        """
        inputs = {"x": x}
        attrs = {"axis": axis}
        outputs = Outputs(("out",))
        return cast(One, self._apply("softmax", inputs, attrs, outputs))

    def softmax_grad(self, out: In, out_grad: In, *, axis: int | Late = -1) -> One:
        """The gradient of softmax.

        x_grad = out·(out_grad - Σout·out_grad) along `axis`.
        """
        inputs = {"out": out, "out_grad": out_grad}
        attrs = {"axis": axis}
        outputs = Outputs(("x_grad",))
        return cast(One, self._apply("softmax_grad", inputs, attrs, outputs))

    def sum(
        self, x: In, *, axis: int | Sequence[int] | Late | None = None, keepdim: bool | Late = False
    ) -> One:
        """Sum over axes.

        out = Σx over `axis`, accumulated in float64.
        """
        inputs = {"x": x}
        attrs = {"axis": axis, "keepdim": keepdim}
        outputs = Outputs(("out",))
        return cast(One, self._apply("sum", inputs, attrs, outputs))

    def sum_grad(
        self,
        x: In,
        out_grad: In,
        *,
        axis: int | Sequence[int] | Late | None = None,
        keepdim: bool | Late = False,
    ) -> One:
        """The gradient of sum.

        x_grad = out_grad, repeated along `axis` to the shape of x.
        """
        inputs = {"x": x, "out_grad": out_grad}
        attrs = {"axis": axis, "keepdim": keepdim}
        outputs = Outputs(("x_grad",))
        return cast(One, self._apply("sum_grad", inputs, attrs, outputs))


SyncMethods = _Methods[
    TensorLike,
    Never,
    Array,
    DropoutResult[Array],
    RreluResult[Array],
    MulGradResult[Array],
    AdamwResult[Array],
    AddGradResult[Array],
    CrossEntropyWithSoftmaxResult[Array],
    MultiplyGradResult[Array],
]
AsyncMethods = _Methods[
    TensorLike,
    Never,
    Coroutine[Any, Any, Array],
    Coroutine[Any, Any, DropoutResult[Array]],
    Coroutine[Any, Any, RreluResult[Array]],
    Coroutine[Any, Any, MulGradResult[Array]],
    Coroutine[Any, Any, AdamwResult[Array]],
    Coroutine[Any, Any, AddGradResult[Array]],
    Coroutine[Any, Any, CrossEntropyWithSoftmaxResult[Array]],
    Coroutine[Any, Any, MultiplyGradResult[Array]],
]
GraphMethods = _Methods[
    Value | TensorLike,
    Attr,
    Value,
    DropoutResult[Value],
    RreluResult[Value],
    MulGradResult[Value],
    AdamwResult[Value],
    AddGradResult[Value],
    CrossEntropyWithSoftmaxResult[Value],
    MultiplyGradResult[Value],
]
