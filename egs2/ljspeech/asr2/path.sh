# shellcheck shell=bash
# Puts espnet-ext on the PATH: a checkout's tools/venv, or else the one that is there, or else a new tools/venv.
checkout=$PWD
while [[ -n $checkout && ! -f $checkout/tools/activate.sh ]]; do checkout=${checkout%/*}; done
# shellcheck source=/dev/null
[[ -z $checkout ]] || . "$checkout/tools/activate.sh"
