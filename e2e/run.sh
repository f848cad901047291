#!/usr/bin/env bash
# Run the tests of e2e/ on a throw-away cluster, which is taken down however they end. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
cluster=$PWD/e2e/cluster.sh

"$cluster" install
"$cluster" up
trap '"$cluster" down' EXIT
trap 'exit 130' INT
trap 'exit 143' TERM HUP

e2e/build-images.sh
# The cluster's network has no route out, so the weights are downloaded first.
.venv/bin/python e2e/support/weights.py
E2E_LOAD_IMAGE="$(printf %q "$cluster") load-image"
export E2E_CLUSTER=$cluster E2E_LOAD_IMAGE HF_HUB_OFFLINE=1
pytest() { "$cluster" exec -- .venv/bin/pytest e2e --verbose --durations=10 --timeout=1200 "$@"; }
if (($#)); then
  pytest "$@"
else
  # Most tests only wait, so they go side by side. Those that disturb the operator or a node go alone.
  pytest -m "not exclusive" --numprocesses 4 --dist loadscope
  pytest -m exclusive
fi
