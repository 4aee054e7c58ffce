#!/usr/bin/env bash
# Build an image with buildah and run it, with no Docker engine and no image registry.
#
#   [WITH_RAY=1] scripts/check_image.sh [cpu|gpu] [pytest arguments]
#
# Needs root, Debian's buildah, debootstrap and iproute2, and the environment of `make test`.
set -euo pipefail
cd "$(dirname "$0")/.."

export TARGET=${1:-cpu} WITH_RAY=${WITH_RAY:-0}
fail() { echo "check_image: $1" >&2; exit 2; }
[[ $TARGET == [cg]pu ]] || fail "the target is cpu or gpu, not $TARGET"
[[ $EUID == 0 ]] || fail "run this as root: it makes namespaces and mounts"
hash buildah debootstrap ip || fail "apt-get install buildah debootstrap iproute2"
[[ -x .venv/bin/pytest ]] || fail "run \`make .venv/.installed\` first"

work=$(mktemp -d /var/tmp/opserve-image.XXXXXX)
trap 'rm -rf --one-file-system "$work"' EXIT
buildah() { command buildah --root "$work/storage" --runroot "$work/run" --storage-driver vfs "$@"; }

# The base image's stand-in: the same Debian release, with that release's own Python and pip.
suite=$(sed -n 's/^ARG BASE_IMAGE=.*-//p' Dockerfile)
base=build/base-$suite.tar
if [[ ! -f $base ]]; then
    debootstrap --variant=minbase --include=python3-pip,python-is-python3 "$suite" "$work/base"
    mkdir -p build
    tar -C "$work/base" --exclude='*.deb' --exclude='./dev/*' -cf "$base.partial" .
    mv "$base.partial" "$base"
fi
container=$(buildah from scratch)
buildah add --quiet "$container" "$base" /
# pip then trusts what this machine trusts, such as a proxy's certificate authority.
buildah copy --quiet "$container" /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin \
    --env PIP_CERT=/etc/ssl/certs/ca-certificates.crt "$container"
buildah commit --quiet --rm --format docker "$container" stand-in

# Only Docker's format records a health check.
buildah build --isolation chroot --pull-never --format docker --target "$TARGET" --tag opserve \
    --build-arg BASE_IMAGE=stand-in --build-arg WITH_RAY="$WITH_RAY" .

IMAGE_ROOT=$(buildah mount "$(buildah from --pull-never opserve)")
IMAGE_INSPECTION=$(buildah inspect --type image opserve)
export IMAGE_ROOT IMAGE_INSPECTION
du -sh "$IMAGE_ROOT/opt/opserve"

# The image listens on every address, so it gets a network that has only loopback.
unshare --net sh -c 'ip link set lo up && exec "$@"' - \
    .venv/bin/pytest -v tests/packaging/image_checks.py "${@:2}"
