"""Seeded mutations of small models. Each is refused with a message, or else runs.

FUZZ_CASES sets how many single operators are tried, and FUZZ_BACKEND where they run. Exported
models take longer, so fewer of those are tried.
"""

import os
from collections import Counter
from random import Random

import numpy as np
import pytest

from opserve_kernels.dtypes import NUMPY_DTYPES, Spec
from opserve_kernels.errors import OpError
from tests.onnx.mutations import mutated
from tests.onnx.node_cases import model_and_inputs, node_cases
from tests.onnx.support import TINY, Imported, tiny

CASES = int(os.environ.get("FUZZ_CASES", "3000"))
BACKEND = os.environ.get("FUZZ_BACKEND", "numpy")
MOST_BYTES = 1 << 24  # a service would refuse a much larger call by its limits


def exported_models():
    return [[tiny(name)[0] for name in TINY]]


def single_operators():
    """In groups, since a few operators have most of the cases."""
    groups = {}
    for name, case in node_cases().items():
        if "expanded" not in name:
            model, _ = model_and_inputs(case, case.data_sets[0][0])
            groups.setdefault(model.graph.node[0].op_type, []).append(model)
    return list(groups.values())


def inputs_for(op, seed):
    """None if they would be large."""
    inputs, random = {}, np.random.default_rng(seed)
    for name in sorted(op.inputs.keys() - op.stored.weights.keys()):
        declared = op.stored.declared_shapes.get(name, (2, 2))
        spec = Spec(op.inputs[name].dtypes[0], [3 if isinstance(n, str) else n for n in declared])
        if Spec(spec.dtype, [n or 1 for n in spec.shape]).nbytes > MOST_BYTES:
            return None
        is_float = op.inputs[name].is_float
        values = random.normal(size=spec.shape) if is_float else random.integers(0, 3, spec.shape)
        inputs[name] = np.asarray(values).astype(NUMPY_DTYPES[spec.dtype])
    return inputs


def outcome_of(data, seed):
    try:
        imported = Imported(data)
        inputs = inputs_for(imported.op, seed)
        if inputs is None or imported.program(inputs).bytes_touched > MOST_BYTES:
            return "large"
        results = imported(inputs, BACKEND)
    except OpError as error:
        return "refused" if 10 < len(str(error).encode()) < 2000 else f"unclear: {error}"
    dtypes = {name: result.dtype.name for name, result in results.items()}
    return "ran" if dtypes == imported.op.stored.output_dtypes else f"not as described: {dtypes}"


@pytest.mark.parametrize(
    ("originals", "count"),
    [(exported_models, CASES // 25), pytest.param(single_operators, CASES, marks=pytest.mark.slow)],
)
def test_a_mutated_model_is_refused_or_runs(originals, count):
    groups, outcomes = originals(), Counter()
    for seed in range(count):
        random = Random(seed)
        data = mutated(random, random.choice(random.choice(groups)))
        try:
            outcomes[outcome_of(data, seed)] += 1
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
    assert outcomes.keys() <= {"ran", "refused", "large"}
    assert min(outcomes["ran"], outcomes["refused"]) > count / 10, outcomes
