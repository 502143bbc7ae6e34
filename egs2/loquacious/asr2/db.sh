# shellcheck shell=bash
# A copy of speechbrain/LoquaciousSet, with dev/, test/ and small/. Left empty, shards are read from Hugging Face.
export LOQUACIOUS=${LOQUACIOUS:-}
