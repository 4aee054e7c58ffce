#!/bin/sh
# Run an op, and then its gradient, with curl. OPSERVE_URL and OPSERVE_API_KEY are optional.
set -eu

post() {
    curl -sS --fail-with-body -H "Authorization: Bearer ${OPSERVE_API_KEY:-}" \
        "${OPSERVE_URL:-http://127.0.0.1:8000}$1" -d "$2"
    echo
}

post /ops/gelu '{"inputs": {"x": [-1, 0, 2]}}'
post '/ops/gelu_grad?approximate=true' '{"inputs": {"x": [-1, 0, 2], "out_grad": [1, 1, 1]}}'
