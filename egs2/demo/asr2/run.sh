#!/usr/bin/env bash
# The whole toolkit on synthetic speech, with no corpus to fetch. See ./run.sh --help.
set -euo pipefail
cd "$(dirname "$0")"
# shellcheck source=/dev/null
. ./path.sh

exec espnet-ext recipe run \
    --config conf/default.yaml \
    --train_set train \
    --valid_set dev \
    --test_sets "test" \
    "$@"
