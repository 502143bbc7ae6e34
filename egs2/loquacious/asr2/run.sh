#!/usr/bin/env bash
# The Loquacious Set. See ./run.sh --help.
set -euo pipefail
cd "$(dirname "$0")"
# shellcheck source=/dev/null
. ./path.sh

exec espnet-ext recipe run \
    --config conf/paper.yaml \
    --train_set train \
    --valid_set dev \
    --test_sets "test" \
    "$@"
