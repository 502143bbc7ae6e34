#!/usr/bin/env bash
# LJSpeech, from published self-supervised units and no audio. See ./run.sh --help.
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
