#!/usr/bin/env bash
# The multi-view paper on LibriSpeech. See ./run.sh --help.
set -euo pipefail
cd "$(dirname "$0")"
# shellcheck source=/dev/null
. ./path.sh

train_set=train_960
if [[ " $* " =~ [\ =/](cpu|stabletoken_cpu)\.yaml\  ]]; then train_set=train_clean_5; fi

exec espnet-ext recipe run \
    --config conf/paper.yaml \
    --train_set "$train_set" \
    --valid_set dev \
    --test_sets "test_clean test_other" \
    "$@"
