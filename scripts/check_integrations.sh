#!/usr/bin/env bash
# Test opserve with tools that are too large for `make test`: PyTorch, Paddle, JAX, Triton's
# perf_analyzer and a browser. Needs x86-64 Linux, and Debian's chromium and libb64-0d.
# Arguments go to pytest, as in `-k browser`.
set -euo pipefail
cd "$(dirname "$0")/.."

tools=$PWD/.venv-integrations
wanted=$(cat requirements/run.txt tests/integrations/requirements.txt | sha256sum)
if [[ ! -f $tools/.installed || $(<"$tools/.installed") != "$wanted" ]]; then
    "${PYTHON:-python3}" -m venv "$tools"
    install() { "$tools/bin/pip" install --quiet --no-compile "$@"; }
    install -r requirements/run.txt -r tests/integrations/requirements.txt
    install --no-deps --editable .
    # This older wheel has a perf_analyzer that Debian 12's glibc can run. It links to cudart.
    install --no-deps --upgrade --target "$tools/perf-analyzer" \
        tritonclient==2.41.1 nvidia-cuda-runtime-cu12==12.9.79
    echo "$wanted" >"$tools/.installed"
fi

PATH=$tools/perf-analyzer/bin:$PATH \
    LD_LIBRARY_PATH=$tools/perf-analyzer/nvidia/cuda_runtime/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} \
    "$tools/bin/pytest" --quiet tests/integrations/*_checks.py "$@"
