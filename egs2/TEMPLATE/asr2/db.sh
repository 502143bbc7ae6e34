# shellcheck shell=bash disable=SC2034
# Your corpus, and the options of 'espnet-ext prepare-data' that it needs.
CORPUS=${CORPUS:-}
corpus_options=()
