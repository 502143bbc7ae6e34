# shellcheck shell=bash
# Source this to put espnet-ext on the PATH: tools/venv, or else the one that is there, or else a new tools/venv.
tools=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
if [[ ! -f $tools/venv/.installed ]] && ! command -v espnet-ext >/dev/null; then
    "$tools/install.sh"
fi
if [[ -f $tools/venv/.installed ]]; then
    export PATH=$tools/venv/bin:$PATH
fi
