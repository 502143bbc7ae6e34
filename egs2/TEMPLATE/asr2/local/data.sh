#!/usr/bin/env bash
# Stage 1: write wav.scp, text and utt2spk to $datadir/train, $datadir/dev and $datadir/test.
# Replace the last line with your own preparation if prepare-data can't read your corpus.
set -euo pipefail
# shellcheck source=/dev/null
. ./db.sh

[[ -n $CORPUS ]] || { echo "Set CORPUS in db.sh, or write your own local/data.sh" >&2 && exit 2; }
# shellcheck disable=SC2154  # db.sh sets the options.
espnet-ext prepare-data "${datadir:-data}" --from "$CORPUS" "${corpus_options[@]}" "$@"
