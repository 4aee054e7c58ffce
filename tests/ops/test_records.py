"""Every op against its record, in each dtype and by each route."""

import functools
import re

import numpy as np
import pytest

import opserve_kernels
from opserve_client import InvalidRequestError
from opserve_kernels import OpError
from opserve_kernels.ops import OPS
from tests.ops.accuracy import FLOATS, assert_same_bits
from tests.ops.record import Sample
from tests.ops.records import RECORDS
from tests.ops.routes import everywhere, on_backends, over_http

# Round a vector, a tile, the numpy back end's block and a thread's share.
EDGE_SIZES = (1, 31, 32, 33, 511, 512, 513, 16385, 32767, 32768, 32769)
THREADED_SIZE = 3 * 2**17 + 77

every_op = pytest.mark.parametrize("op", RECORDS)


def ops_and_dtypes(quick=FLOATS, only=lambda record: True):
    """Dtypes outside `quick` are marked slow."""
    return pytest.mark.parametrize(
        ("op", "dtype"),
        [
            pytest.param(op, dtype, marks=[] if dtype in quick else pytest.mark.slow)
            for op, record in RECORDS.items()
            for dtype in record.dtypes
            if only(record)
        ],
    )


def small_samples(record):
    """Its own samples, then empty tensors and the least rank."""
    shapes = [(3, 5), (0, 5), (3, 0), (2, 0, 3), (4,) * record.least_rank, (1,) * 15]
    return [*(Sample(record.shapes_for(shape)) for shape in shapes), *record.samples]


def sized(record, size):
    return Sample(record.shapes_for((size,) + (1,) * (record.least_rank - 1)))


def assert_refused(run, op, argument, inputs, attrs):
    with pytest.raises((OpError, InvalidRequestError)) as caught:
        run(op, inputs, attrs)
    assert getattr(caught.value, "status", 422) == 422
    assert str(caught.value).startswith(f"{op}: ")
    assert re.match(rf"({op}: )?({argument}: |unknown \w+ '{argument}')", str(caught.value))


def test_every_op_has_a_record_with_bad_inputs():
    assert RECORDS.keys() == OPS.keys()
    assert all(record.refusals for record in RECORDS.values())


@on_backends
@ops_and_dtypes()
def test_results_are_within_the_bounds(run, op, dtype):
    record, call = RECORDS[op], functools.partial(run, op)
    for sample in small_samples(record):
        record.verify(call, dtype, sample)
    for shapes, attrs in [Sample(), *record.samples]:
        if shapes is None:
            record.verify(call, dtype, Sample(record.shapes_for((400, 3)), attrs), special=True)


@on_backends
@ops_and_dtypes(quick=["float32"])
def test_sizes_round_each_edge(run, op, dtype):
    for size in EDGE_SIZES:
        RECORDS[op].verify(functools.partial(run, op), dtype, sized(RECORDS[op], size))


@over_http
@ops_and_dtypes()
def test_the_service_gives_the_same_results(run, op, dtype):
    record, call = RECORDS[op], functools.partial(run, op)
    record.verify(call, dtype, Sample(record.shapes_for((40, 3))), special=True)
    for sample in small_samples(record) if dtype == "float32" else ():
        record.verify(call, dtype, sample)


@ops_and_dtypes(quick=["float32"], only=lambda record: record.elementwise)
def test_the_thread_count_changes_no_bit(op, dtype):
    record = RECORDS[op]
    inputs = record.inputs(dtype, sized(record, THREADED_SIZE).shapes)
    call = functools.partial(opserve_kernels.run, op, inputs, record.attrs, backend="llvm")
    alone = call(threads=1)
    assert_same_bits(call(threads=2), alone)
    assert_same_bits(call(threads=5), alone)


@pytest.mark.slow
@on_backends
@every_op
def test_a_large_tensor_is_within_the_bounds(run, op):
    RECORDS[op].verify(functools.partial(run, op), "float32", sized(RECORDS[op], THREADED_SIZE))


@pytest.mark.gpu
@ops_and_dtypes(only=lambda record: record.elementwise)
def test_the_gpu_gives_the_bits_of_the_cpu(op, dtype):
    record = RECORDS[op]
    inputs = record.inputs(dtype, sized(record, THREADED_SIZE).shapes, special=True)
    for shapes, attrs in [Sample(), *record.samples]:
        if shapes is None:
            call = functools.partial(opserve_kernels.run, op, inputs, {**record.attrs, **attrs})
            assert_same_bits(call(backend="cuda"), call(backend="llvm"))


@everywhere
@every_op
def test_a_bad_call_is_refused_by_name(run, op):
    record = RECORDS[op]
    for argument, shapes, attrs in record.refusals:
        given = {name: s for name, s in {**record.shapes_for(), **shapes}.items() if s is not None}
        assert_refused(run, op, argument, record.inputs("float32", given), record.attrs | attrs)
    inputs = record.inputs("float32")
    assert_refused(run, op, "bogus", inputs, {**record.attrs, "bogus": 1})
    assert_refused(run, op, "bogus", {**inputs, "bogus": np.ones(1)}, record.attrs)
    for name in inputs:
        assert_refused(run, op, name, {**inputs, name: None}, record.attrs)
    for name in record.attrs.keys() - {"seed"}:
        others = {other: value for other, value in record.attrs.items() if other != name}
        assert_refused(run, op, name, inputs, others)


@pytest.mark.parametrize("op", [op for op in RECORDS if op != "cast"])
def test_a_wrong_or_mixed_dtype_is_refused(op):
    record = RECORDS[op]
    inputs = record.inputs("float32")

    def refuse(name, dtype):
        changed = {**inputs, name: inputs[name].astype(dtype)}
        assert_refused(opserve_kernels.run, op, name, changed, record.attrs)

    floats = [name for name, array in inputs.items() if array.dtype == "float32"]
    for name in inputs:
        refuse(name, "int32" if name in floats else "float32")
    for name in floats[1:] if op != "cast_grad" else ():
        refuse(name, "float64")
    for name in floats:
        for dtype in set(FLOATS) - set(record.dtypes):
            refuse(name, dtype)


@everywhere
@pytest.mark.parametrize("op", [op for op, record in RECORDS.items() if len(record.outputs) > 1])
def test_each_output_can_be_had_alone(run, op):
    record = RECORDS[op]
    call = functools.partial(run, op, record.inputs("float32"), record.attrs)
    for name, array in call().items():
        assert_same_bits(call(outputs=[name]), {name: array})


@pytest.mark.parametrize("op", [op for op in RECORDS if f"{op}_grad" in RECORDS])
def test_a_gradient_op_matches_finite_differences(ops, op):
    """It is given the forward reply's attrs and values as they came."""
    record, rule = RECORDS[op], OPS[f"{op}_grad"]
    output = next(name for name in record.outputs if f"{name}_grad" in rule.inputs)
    rng = np.random.default_rng(1)
    for shapes, attrs in [Sample(), *record.samples]:
        inputs = record.inputs("float64", shapes)
        exact = {"dtype": "float64"} if op == "cast" else {}
        forward = ops.call(op, inputs, {**record.attrs, **attrs, **exact})
        upstream = rng.normal(size=forward.outputs[output].shape)
        known = {**inputs, **forward.outputs, f"{output}_grad": upstream}
        backward = ops.call(rule.name, {name: known[name] for name in rule.inputs}, forward.attrs)
        for name, gradient in backward.outputs.items():
            source = name.removesuffix("_grad")
            step = 1e-6 * rng.normal(size=gradient.shape)
            above, below = (
                opserve_kernels.run(op, {**inputs, source: np.array(x)}, forward.attrs)[output]
                for x in (inputs[source] + step, inputs[source] - step)
            )
            change = np.nansum((above - below) * upstream) / 2  # the mean of nothing is NaN
            assert np.sum(gradient * step) == pytest.approx(change, rel=1e-6, abs=1e-13)
