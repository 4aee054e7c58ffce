#!/bin/sh
# Start Prometheus on one opserve, with the key and scheme that the server's settings call for.
# Its configuration cannot read the environment, so they go into files.
#
#   start.sh HOST:PORT [Prometheus's flags]
set -eu

target=$1
shift
folder=$(mktemp -d)
cp "$(dirname "$0")/prometheus.yml" "$folder"
printf '%s\n' "${OPSERVE_API_KEYS:-}" | tr , '\n' | sed -n '/[^[:space:]]/{p;q;}' > "$folder/key"
echo "[{targets: ['$target'], labels: {__scheme__: http${OPSERVE_TLS_CERT:+s}}}]" \
    > "$folder/target.yml"
exec prometheus --config.file="$folder/prometheus.yml" "$@"
