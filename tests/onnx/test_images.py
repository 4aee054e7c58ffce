"""Operators on images agree with ONNX Runtime, however an image is stored, and have gradients."""

from random import Random

import numpy as np
import pytest
from onnx import helper, numpy_helper

from opserve_kernels.compiler.tasks import Tiled
from opserve_kernels.errors import OpError
from opserve_kernels.ir.steps import Product
from tests.graphs.test_rows import can_batch
from tests.onnx.support import (
    Imported,
    as_model,
    assert_close,
    by_onnx_runtime,
    noise,
    parsed,
    tiny,
)
from tests.onnx.test_gradients import assert_slopes
from tests.ops.accuracy import assert_same_bits


def one_node(operator, shape, *others, is_by_place=False, opset=21, **attrs):
    """A model, and its input. `others` are the node's further inputs, with None for a gap."""
    x, rank = noise(*shape), len(shape)
    names = ["" if values is None else f"w{n}" for n, values in enumerate(others)]
    order = [0, rank - 1, *range(1, rank - 1)] if is_by_place else list(range(rank))
    nodes = [
        helper.make_node("Transpose", ["x"], ["image"], perm=order),
        helper.make_node(operator, ["image", *names], ["y"], **attrs),
    ]
    x = np.ascontiguousarray(x.transpose(np.argsort(order)))
    ports = [helper.make_tensor_value_info("x", 1, x.shape)]
    weights = [
        numpy_helper.from_array(w, name) for name, w in zip(names, others, strict=True) if name
    ]
    graph = helper.make_graph(
        nodes, "g", ports, [helper.make_tensor_value_info("y", 1, None)], weights
    )
    return as_model(graph, opset), {"x": x}


def numbers(random, count, least, most):
    return [random.randint(least, most) for _ in range(count)]


def conv(random):
    count, group = random.randint(1, 3), random.choice([1, 1, 1, 2])
    channels = group * random.choice([1, 3, 16, 256 if count < 3 else 5])
    outputs = group * random.choice([1, 16, 17, 64])
    if random.random() < 0.25:  # each filter sees its own channel
        group = channels = outputs = random.choice([3, 20, 32])
    weight = noise(outputs, channels // group, *numbers(random, count, 1, 3))
    attrs = {name: numbers(random, count, 1, 2) for name in ("strides", "dilations")}
    attrs |= {"pads": numbers(random, 2 * count, 0, 2), "group": group}
    shape = (random.randint(1, 2), channels, *numbers(random, count, 5, 9))
    return ("Conv", shape, weight, noise(outputs)), attrs


def conv_transpose(random):
    count, group, each = random.randint(1, 3), random.choice([1, 1, 2]), random.choice([1, 3, 16])
    channels, lengths = group * random.choice([1, 5]), numbers(random, count, 3, 5)
    strides, sizes = numbers(random, count, 1, 3), numbers(random, count, 1, 3)
    attrs = {"strides": strides, "dilations": numbers(random, count, 1, 2), "group": group}
    match random.randrange(5):
        case 0:
            attrs["pads"] = numbers(random, 2 * count, 0, 1)
            attrs["output_padding"] = [random.randrange(stride) for stride in strides]
        case 1:  # ONNX Runtime gives a smaller image than ONNX says if a window is below its stride
            attrs["auto_pad"], sizes = random.choice(["SAME_UPPER", "SAME_LOWER"]), [3] * count
        case 2:
            pairs = zip(lengths, strides, strict=True)
            attrs["output_shape"] = [(length - 1) * stride + 1 for length, stride in pairs]
        case 3:
            sizes, attrs["dilations"] = strides, [1] * count
    weights = noise(channels, each, *sizes), noise(group * each)
    return ("ConvTranspose", (2, channels, *lengths), *weights), attrs


def pool(random):
    count = random.randint(1, 3)
    attrs = {
        "kernel_shape": numbers(random, count, 2, 3),
        "strides": numbers(random, count, 1, 2),
        "pads": numbers(random, 2 * count, 0, 1),
    }
    shape = (2, random.choice([1, 3, 16]), *numbers(random, count, 3, 8))
    return (random.choice(["MaxPool", "AveragePool"]), shape), attrs


def resize(random):
    """Scales are exact in float32, in which ONNX Runtime finds the nearest element."""
    mode, lengths = random.choice(["nearest", "linear", "cubic"]), numbers(random, 2, 4, 9)
    coordinates = ["half_pixel", "pytorch_half_pixel", "asymmetric", "half_pixel_symmetric"]
    scales, sizes = np.float32([1, 1, *random.choices([0.5, 0.75, 1, 1.5, 2, 4], k=2)]), None
    attrs = {"mode": mode}
    if mode == "nearest":
        attrs["nearest_mode"] = random.choice(["floor", "ceil", "round_prefer_floor"])
        coordinates.pop()
    elif random.random() < 0.5:
        scales, sizes = None, np.int64([2, 3, *numbers(random, 2, 2, 20)])
        coordinates.append("align_corners")
    if mode != "nearest" and random.random() < 0.3:
        attrs["antialias"], attrs["exclude_outside"], coordinates = 1, 1, ["half_pixel"]
    attrs["coordinate_transformation_mode"] = random.choice(coordinates)
    return ("Resize", (2, 3, *lengths), None, scales, sizes), attrs


def norm(random):
    shape = (2, 6, *numbers(random, random.randint(1, 3), 2, 5))
    given = shape, noise(6), noise(7)[:6]
    if random.random() < 0.5:
        return ("InstanceNormalization", *given), {}
    return ("GroupNormalization", *given), {"num_groups": random.choice([1, 2, 6])}


def other(random):
    shape = (2, 8, 3, 5)
    index = np.int64([[1, -1], [0, 2], [1, 3]])
    return random.choice(
        [
            (("PRelu", shape, noise(8, 1, 1)), {}),
            (("Elu", shape), {"alpha": 0.5}),
            (("Selu", shape), {}),
            (("DepthToSpace", shape), {"blocksize": 2, "mode": random.choice(["DCR", "CRD"])}),
            (("Concat", shape, noise(2, 3, 3, 5)), {"axis": 1}),
            (("ScatterND", shape, index, noise(3, 3, 5)), {}),
            (("ScatterND", shape, index[[0, 1, 0]], noise(3, 3, 5)), {"reduction": "add"}),
        ]
    )


FAMILIES = pytest.mark.parametrize("family", [conv, conv_transpose, pool, resize, norm, other])


@FAMILIES
@pytest.mark.parametrize(
    ("backend", "cases"),
    [
        ("numpy", 12),
        pytest.param("llvm", 20, marks=pytest.mark.slow),
        pytest.param("simulated", 1, marks=pytest.mark.slow),
    ],
)
def test_an_operator_agrees_however_its_image_is_stored(family, backend, cases):
    for seed in range(cases):
        given, attrs = family(Random(seed))
        results = []
        for is_by_place in (False, True):
            model, inputs = one_node(*given, is_by_place=is_by_place, **attrs)
            results.append(Imported(model)(inputs, backend))
            assert_close(results[-1], by_onnx_runtime(model, inputs))
        if backend == "llvm":
            assert_same_bits(*results)


@FAMILIES
def test_an_operators_gradients_give_the_slope(family):
    for seed in range(12 if family is other else 5):
        given, attrs = family(Random(seed))
        assert_slopes(*one_node(*given, is_by_place=seed % 2, **attrs), "numpy")


@pytest.mark.parametrize("group", [1, 32])
def test_a_filter_has_the_same_bits_among_few_and_among_many(group):
    """The two take different steps."""
    weight, attrs = noise(32, 32 // group, 3, 3), {"pads": [1, 0, 1, 2]}
    many, inputs = one_node("Conv", (2, 32, 6, 7), weight, group=group, **attrs)
    x = inputs["x"][:, : 32 if group == 1 else 2]
    few, _ = one_node("Conv", x.shape, weight[:2], group=min(group, 2), **attrs)
    expected = Imported(few)({"x": x}, "llvm")
    assert_same_bits({"y": Imported(many)(inputs, "llvm")["y"][:, :2]}, expected)


@pytest.mark.parametrize("group", [1, 256])
def test_convolutions_of_many_channels_are_batched(group):
    text = f"""g (float[n, 256, 4, 4] x) => (float[n, 256, 4, 4] y) {{
        y = Conv<pads=[1, 1, 1, 1], group={group}>(x, w)
    }}"""
    assert can_batch(parsed(text, w=noise(256, 256 // group, 3, 3)), {"x": noise(1, 256, 4, 4)})


def test_convolutions_neither_copy_their_windows_nor_turn_their_images():
    text = """g (float[n, 3, 20, 20] x) => (float[n, 32, 5, 5] y) {
        first = Conv<pads=[1, 1, 1, 1]>(x, w, b)
        positive = Relu(first)
        small = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(positive)
        y = Conv<pads=[1, 1, 1, 1], strides=[2, 2]>(small, v)
    }"""
    model = parsed(text, w=noise(32, 3, 3, 3), b=noise(32), v=noise(32, 32, 3, 3))
    tasks = Imported(model).program({"x": noise(2, 3, 20, 20)}).plan(tiled=True).tasks
    assert not any(isinstance(task, Product) for task in tasks)
    products = [task for task in tasks if isinstance(task, Tiled)]
    assert [(bool(task.unfolding), len(task.passes)) for task in products] == [(True, 1), (True, 0)]
    passes = [task for task in tasks[:-1] if not isinstance(task, Tiled)]
    assert {source.layout[0][1] for task in passes for source in task.sources} == {1}


@pytest.mark.slow
def test_an_image_has_the_same_bits_alone_and_in_a_batch():
    model, (inputs, _) = tiny("unet")
    imported = Imported(model)
    alone = imported({"x": inputs["x"][1:]}, "llvm")
    assert_same_bits(alone, {"out": imported(inputs, "llvm")["out"][1:]})


def test_elu_keeps_the_digits_of_a_small_input():
    x = -np.float32([1e-30, 1e-9, 1e-4, 0.3, 5, 100, np.inf])
    y = Imported(parsed("g (float[n] x) => (float[n] y) { y = Elu(x) }"))({"x": x})["y"]
    np.testing.assert_allclose(y, np.expm1(x.astype(float)), 4e-7)


def test_a_group_norm_had_a_scale_for_each_group_before_opset_21():
    given, scale, bias = ("GroupNormalization", (2, 6, 5)), noise(2), noise(3)[:2]
    old, inputs = one_node(*given, scale, bias, num_groups=2, opset=18)
    new, _ = one_node(*given, scale.repeat(3), bias.repeat(3), num_groups=2)
    assert_close(Imported(old)(inputs), by_onnx_runtime(new, inputs))


@pytest.mark.parametrize("scale", [0.7, 0.5, 3])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_in_opset_10(mode, scale):
    scales = np.float32([1, 1, scale, scale])
    model, inputs = one_node("Resize", (1, 2, 10, 7), scales, mode=mode, opset=10)
    assert_close(Imported(model)(inputs), by_onnx_runtime(model, inputs))


@pytest.mark.parametrize(("new", "old"), [(1, 3), (2, 3), (3, 5), (6, 5), (1, 10), (7, 10)])
def test_the_nearest_place_is_found_by_the_fraction_that_a_scale_was_rounded_from(new, old):
    attrs = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    model, inputs = one_node("Resize", (1, 1, 30), None, np.float32([1, 1, new / old]), **attrs)
    places = np.arange(30 * new // old) * old // new
    assert_close(Imported(model)(inputs), {"y": inputs["x"][..., places]}, 0)


IMAGE = (1, 4, 5, 5)
ALIGNED = {"coordinate_transformation_mode": "align_corners"}


@pytest.mark.parametrize(
    ("given", "attrs", "cause"),
    [
        (("Resize", IMAGE, None, np.float32([1, 1, 0.5, 0.5])), ALIGNED, "a whole size"),
        (("Resize", IMAGE, None, np.float32([1, 1, np.nan, 1])), {}, "scales: expected numbers"),
        (("Resize", IMAGE, None, None, np.int64([1, 4, -1, 1])), {}, "sizes: expected"),
        (("Resize", IMAGE, None, None, np.int64([2**40] * 4)), {}, "too large"),
        (("Resize", IMAGE), {}, "either scales or sizes"),
        (("ConvTranspose", IMAGE, noise(3, 2, 2, 2)), {}, "w: expected"),
        (("ConvTranspose", IMAGE, noise(4, 2, 2, 2)), {"pads": [3] * 4}, "its pads leave"),
        (("GroupNormalization", IMAGE, noise(4), noise(4)), {"num_groups": 3}, "a divisor"),
        (("DepthToSpace", IMAGE), {"blocksize": 3}, "its square"),
        (("PRelu", IMAGE, noise(2, 1, 1, 1)), {}, "slope: expected"),
        (("ScatterND", IMAGE, np.int64([[0, 4]]), noise(1, 5, 5)), {}, r"in \[-4, 4\), got 4"),
        (("ScatterND", IMAGE, np.int64([[0]]), noise(*IMAGE)), {"reduction": "max"}, "'max'"),
    ],
)
def test_a_refusal_names_its_cause(given, attrs, cause):
    model, inputs = one_node(*given, **attrs)
    with pytest.raises(OpError, match=cause):
        Imported(model)(inputs)
