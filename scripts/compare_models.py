"""Compare opserve with ONNX Runtime on the files that scripts/export_models.py made.

    python scripts/compare_models.py FOLDER/*.onnx

It prints each model's worst error as a share of its largest output, and processor times. It exits
with 1 if an error is over TOLERANCE.
"""

import argparse
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import onnxruntime

from opserve_kernels.backends import BACKENDS, open_backend
from opserve_kernels.backends.base import Backend
from opserve_kernels.dtypes import HostArray
from opserve_kernels.local import run_on
from opserve_kernels.onnx import model_op, read_model
from opserve_kernels.onnx.reader import read
from opserve_kernels.onnx.simplify import simplify
from opserve_kernels.onnx.wire import parse

TOLERANCE = 1e-4


def samples_of(path: Path) -> list[dict[str, HostArray]]:
    samples: defaultdict[str, dict[str, HostArray]] = defaultdict(dict)
    for key, array in np.load(path.with_suffix(".npz")).items():
        number, name = key.split("/", 1)
        samples[number][name] = array
    return list(samples.values())


def patterns_in(definition: bytes) -> Counter[str]:
    model = read(parse(definition))
    simplify(model)
    return Counter(node.operator.name for node in model.nodes if node.spelling)


def compare(path: Path, backend: Backend) -> float:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session, samples = onnxruntime.InferenceSession(path, options), samples_of(path)
    expected = [session.run(None, inputs) for inputs in samples]
    del session

    data, start = path.read_bytes(), time.process_time()
    definition, weights = read_model(data)
    op = model_op(path.stem, definition)
    print(f"{path.stem}: {op.stored.node_count} nodes, read in {time.process_time() - start:.2f} s")
    print(f"  patterns: {dict(patterns_in(definition))}")
    errors = []
    for inputs, wanted in zip(samples, expected, strict=True):
        start = time.process_time()
        results = run_on(backend, op, weights | inputs, {}, None, {})
        seconds = time.process_time() - start
        for (name, got), truth in zip(results.items(), wanted, strict=True):
            is_alike = (got.dtype, got.shape) == (truth.dtype, truth.shape)
            errors.append(np.abs(got - truth).max() / np.abs(truth).max() if is_alike else np.inf)
            print(f"  {name} {list(got.shape)}: error {errors[-1]:.1e}, in {seconds:.2f} s")
    return float(np.max(errors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--backend", choices=BACKENDS, default="llvm")
    arguments = parser.parse_args()
    backend = open_backend(arguments.backend, threads=1)
    errors = [compare(path, backend) for path in arguments.models]
    raise SystemExit(not all(error <= TOLERANCE for error in errors))


if __name__ == "__main__":
    main()
