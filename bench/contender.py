"""One library in a process of its own, which times whatever case it is asked for.

python -m bench.contender NAME THREADS
"""

import importlib
import json
import os
import statistics
import sys
import time

import numpy as np

from bench.cases import Case, Run, check, inputs_of

MODULES = {
    "opserve": "bench.ours",
    "copy": "bench.peers.copy_kernels",
    "NumPy": "bench.peers.numpy_kernels",
    "PyTorch": "bench.peers.torch_kernels",
    "ONNX Runtime": "bench.peers.onnx_kernels",
    "Paddle": "bench.peers.paddle_kernels",
}
_MODEL_RUNNERS = {"OpenVINO": "bench.peers.openvino_models"}
TURN_SECONDS = 0.03


def median_seconds(run: Run, seconds: float = TURN_SECONDS) -> float:
    """A turn's first run refills the caches and wakes the threads, and counts only if alone."""
    times: list[float] = []
    while sum(times) < seconds or (len(times) < 4 and sum(times) < 4 * seconds):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:] or times)


def main(name: str, threads: int) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print
    library = importlib.import_module((MODULES | _MODEL_RUNNERS)[name])
    run = None
    for line in sys.stdin:
        command, *arguments = json.loads(line)
        reply: object = None
        if command == "prepare":
            case = Case(arguments[0], arguments[1], tuple(arguments[2]))
            run = library.prepare(case, inputs_of(case), threads)
            if run is not None and name != "copy":
                check(case, library.as_arrays(run()))
            reply = run is not None
        elif command == "prepare_graph":
            run = library.prepare_graph(arguments[0], threads)
            reply = float(run().double().mean())
        elif command == "prepare_model":
            model, inputs, answer = arguments
            run = library.prepare_model(model, dict(np.load(inputs)), threads)
            np.save(answer, run())
        elif command == "time" and run:
            reply = median_seconds(run, *arguments)
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
