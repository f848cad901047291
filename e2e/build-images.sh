#!/usr/bin/env bash
# Build the operator image and the CPU runtime image from containers/, with cluster.sh's buildah.
# No registry is needed: the Debian base comes from the package mirror.
set -euo pipefail
cd "$(dirname "$0")/.."

BASE=localhost/debian:bookworm
buildah() { e2e/cluster.sh buildah "$@"; }

build_base() {
  local work container
  work=$(mktemp -d)
  unshare --mount --pid --fork --mount-proc mmdebstrap --quiet --variant=apt bookworm "$work/rootfs"
  container=$(buildah from scratch)
  buildah add --quiet "$container" "$work/rootfs" /
  buildah commit --quiet --rm "$container" "$BASE"
  rm -rf --one-file-system "$work"
}

# What this machine's pip is configured with, in the environment or in a file.
pip_setting() { python3 -m pip config list | sed -n "s/^[a-z:]*\.$1='\(.*\)'$/\1/p" | head -n 1; }

flags=(--layers --pull-never --build-arg "BASE=$BASE")
index=$(pip_setting index-url) cert=$(pip_setting cert) wheels=$(pip_setting find-links)
[[ -z $index ]] || flags+=(--build-arg "PIP_INDEX_URL=$index")
[[ ! -f $cert ]] || flags+=(--volume "$cert:/run/pip-ca.crt:ro" --build-arg PIP_CERT=/run/pip-ca.crt)
[[ ! -d $wheels ]] || flags+=(--volume "$(realpath "$wheels"):/run/wheels:ro" --build-arg PIP_FIND_LINKS=/run/wheels)

runtime_flags=(--build-arg ACCELERATOR=cpu)
if compgen -G "$wheels/torch-*+cpu-*.whl" >/dev/null; then
  runtime_flags+=(--build-arg CPU_TORCH_INDEX_URL=) # the wheel is at hand
fi

[[ -n $(buildah images --quiet "$BASE" 2>/dev/null) ]] || build_base
buildah build "${flags[@]}" -f containers/operator.Containerfile -t localhost/splitserve-operator:e2e .
buildah build "${flags[@]}" "${runtime_flags[@]}" -f containers/runtime.Containerfile -t localhost/splitserve:e2e .
