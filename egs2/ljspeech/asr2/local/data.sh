#!/usr/bin/env bash
# Stage 1. The driver exports datadir, train_set, valid_set, test_sets and trained.
set -euo pipefail
# shellcheck source=/dev/null
. ./db.sh

espnet-ext recipe python local/prepare.py "$LJSPEECH_UNITS" "${datadir:-data}" "$@"
