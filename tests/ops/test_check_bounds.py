"""Each op's bound for `opserve check`: our own result is within it, and a wrong one is not."""

import numpy as np
import pytest

import opserve_kernels
from opserve_kernels.checking.compare import Tolerance, compare
from opserve_kernels.ops.registry import builtin_ops
from tests.ops.accuracy import FLOATS
from tests.ops.record import Sample
from tests.ops.records import RECORDS

OPS = builtin_ops()


def judge(op, inputs, attrs, port, *, strict):
    attrs = OPS[op].parse_attrs(attrs.items()).as_used()
    return compare(OPS[op], inputs, attrs, port, Tolerance(strict), shares_seed=True)


def assert_passes(op, inputs, attrs, port, *, strict):
    verdicts = judge(op, inputs, attrs, port, strict=strict)
    assert verdicts.keys() == port.keys()
    for name, verdict in verdicts.items():
        wrong = verdict.wrong
        assert verdict.passed, f"{name} of {attrs}: {verdict.got[wrong]} for {verdict.truth[wrong]}"


@pytest.mark.slow
@pytest.mark.parametrize("op", RECORDS)
def test_our_own_results_pass_the_strict_bounds(op):
    record = RECORDS[op]
    usual = [Sample(record.shapes_for(shape)) for shape in ((40, 70), (0, 5), (3, 0))]
    for dtype in record.dtypes:
        for shapes, attrs in [*usual, *record.samples]:
            attrs = {**record.attrs, **attrs}
            for special in (False, True):
                inputs = record.inputs(dtype, shapes, special=special)
                port = opserve_kernels.run(op, inputs, attrs)
                assert_passes(op, inputs, attrs, port, strict=True)


def spoiled(array):
    """The largest element, off by 1 part in 1,000, or in 20 if it has 16 bits."""
    place, wrong = np.nanargmax(abs(array.astype(float))), array.copy()
    if array.dtype.name in FLOATS:
        error = 0.05 if array.itemsize == 2 else 1e-3
        wrong.flat[place] = float(array.flat[place]) * (1 + error) or 1e-6
    else:
        wrong.flat[place] = not array.flat[place]
    return place, wrong


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("op", RECORDS)
@pytest.mark.slow
def test_one_wrong_element_fails_even_the_lenient_bounds(op, dtype):
    record = RECORDS[op]
    inputs = record.inputs(dtype if dtype in record.dtypes else "float32")
    port = opserve_kernels.run(op, inputs, record.attrs)
    assert_passes(op, inputs, record.attrs, port, strict=True)
    for name, array in port.items():
        place, wrong = spoiled(array)
        verdict = judge(op, inputs, record.attrs, {**port, name: wrong}, strict=False)[name]
        assert np.flatnonzero(verdict.wrong).tolist() == [place], name


def test_the_bounds_of_attention_stay_narrow_at_a_real_size():
    rng = np.random.default_rng(11)
    names = ("query", "key", "value", "out_grad")
    inputs = {name: rng.normal(size=(2, 128, 4, 64)).astype("float32") for name in names}
    inputs["mask"] = np.where(np.arange(128) < 100, 0, -1e9).astype("float32")
    port = opserve_kernels.run("attention_grad", inputs)
    for name, verdict in judge("attention_grad", inputs, {}, port, strict=False).items():
        assert verdict.passed, name
        assert np.median(verdict.allowed) < 0.03 * verdict.truth.std(), name


def test_a_clipped_gradient_may_flow_at_a_limit_that_was_rounded():
    inputs = {"x": np.array([0.1, 0.5], "float32"), "out_grad": np.ones(2, "float32")}
    port = opserve_kernels.run("clip_grad", inputs, {"max": 0.1})
    assert port["x_grad"].tolist() == [1, 0]
    assert_passes("clip_grad", inputs, {"max": 0.1}, port, strict=True)
