# shellcheck shell=bash
# The demo needs no corpus. Its synthetic speech is written here; left empty, that is <datadir>/audio.
export DEMO_AUDIO=${DEMO_AUDIO:-}
