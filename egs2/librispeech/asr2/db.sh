# shellcheck shell=bash
# The folder that holds LibriSpeech/. Left empty, the parts that are needed are downloaded into downloads/.
export LIBRISPEECH=${LIBRISPEECH:-}
