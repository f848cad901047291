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
E2E_LOAD_IMAGE="$(printf %q "$cluster") load-image" HF_HUB_OFFLINE=1 \
  "$cluster" exec -- .venv/bin/pytest e2e --verbose --durations=10 "$@"
