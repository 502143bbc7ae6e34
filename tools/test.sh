#!/usr/bin/env bash
# Runs the tests, installing first if need be. Arguments go to pytest: -m slow runs the slow tier.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=/dev/null
. tools/activate.sh
exec "$(dirname "$(realpath "$(command -v espnet-ext)")")/python" -m pytest "$@"
