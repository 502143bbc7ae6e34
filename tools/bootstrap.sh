# shellcheck shell=bash
# Sourced by install.sh and lock.sh. Finds a supported Python and uv.
tools=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
uv_version=0.14.1

die() { echo "$(basename "$0"): $*" >&2 && exit 1; }

# Each candidate is tried, because a pyenv shim may exist and still not run.
find_python() {
    local minor python
    [[ -z ${PYTHON:-} ]] || { echo "$PYTHON" && return; }
    for minor in 13 12 11; do
        for python in "python3.$minor" "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3."$minor".*/bin/python python3; do
            "$python" -c "import sys; assert sys.version_info[:2] == (3, $minor); print(sys.executable)" 2>/dev/null && return
        done
    done
    die "Python 3.11, 3.12 or 3.13 is needed"
}

# find_uv PYTHON. Debian's python3 comes without pip and ensurepip, so fetch_uv.py then downloads uv's wheel.
find_uv() {
    local directory=$tools/.bootstrap
    if [[ $("$directory/bin/uv" --version 2>/dev/null) != "uv $uv_version"* ]]; then
        "$1" -m pip install --quiet --upgrade --target "$directory" "uv==$uv_version" >&2 ||
            "$1" "$tools/fetch_uv.py" "$uv_version" "$directory/bin/uv" >&2 || die "can't download uv $uv_version"
    fi
    echo "$directory/bin/uv"
}
