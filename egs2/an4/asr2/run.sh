#!/usr/bin/env bash
# CMU AN4: real speech, on two cores. See ./run.sh --help.
set -euo pipefail
cd "$(dirname "$0")"
# shellcheck source=/dev/null
. ./path.sh

exec espnet-ext recipe run \
    --config conf/default.yaml \
    --train_set train_nodev \
    --valid_set train_dev \
    --test_sets "test" \
    "$@"
