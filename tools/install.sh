#!/usr/bin/env bash
# Builds tools/venv from tools/constraints.txt and provides SCTK. Safe to rerun.
# PYTHON chooses the interpreter. TORCH_BACKEND (cu130, cu126, cpu, ...) overrides the torch build chosen for the GPU.
set -euo pipefail
# shellcheck source=tools/bootstrap.sh
. "$(dirname "$0")/bootstrap.sh"
venv=$tools/venv
exec 1>&2 9>"$tools/.install.lock"
flock 9

install_sctk() {
    local directory=$tools/sctk conda
    if command -v sclite >/dev/null || [[ -x /usr/lib/sctk/bin/sclite || -x $venv/bin/sclite ]]; then return; fi
    mkdir -p "$directory"
    if command -v apt-get >/dev/null; then
        # Fetching and unpacking the package, with package lists of our own, needs no root.
        mkdir -p "$directory/lists/partial"
        local apt=(apt-get -qq -o "Dir::State::Lists=$directory/lists" -o "Dir::Cache=$directory" -o "APT::Sandbox::User=$(id -un)")
        if (cd "$directory" && "${apt[@]}" update && "${apt[@]}" download sctk && dpkg-deb -x sctk_*.deb .); then
            rm -rf "$directory/lists" "$directory"/*.deb "$directory"/*.bin
            ln -sf "$directory/usr/lib/sctk/bin/sclite" "$venv/bin/sclite"
            return
        fi
    fi
    for conda in micromamba mamba conda; do
        if command -v "$conda" >/dev/null && "$conda" create -y -q -p "$directory/conda" --override-channels -c conda-forge sctk; then
            ln -sf "$directory/conda/bin/sclite" "$venv/bin/sclite"
            return
        fi
    done
    die "can't get SCTK: install it with 'apt-get install sctk' or 'conda install -c conda-forge sctk'"
}

python=$("$venv/bin/python" -c 'import sys; print(sys.executable)' 2>/dev/null || find_python)
pypi_backend=cu130
installed_backend=$(cat "$venv/.torch_backend" 2>/dev/null || echo "$pypi_backend")
# Without a GPU, as on a login node, the installed build is kept.
backend=${TORCH_BACKEND:-$(cd "$tools/.." && "$python" -B -m espnet_ext.common.gpus)}
backend=${backend:-$installed_backend}

checksum=$(cat "$tools/../setup.py" "$tools/../pyproject.toml" "$tools/constraints.txt" <(echo "$tools $backend") | cksum)
if [[ $(cat "$venv/.installed" 2>/dev/null) != "$checksum" ]]; then
    uv=$(find_uv "$(find_python)")
    echo "Installing into $venv with $python and torch for $backend"
    "$venv/bin/python" -c '' 2>/dev/null || { rm -rf "$venv" && "$uv" venv --quiet --python "$python" "$venv"; }
    options=(--quiet --python "$venv/bin/python" --compile-bytecode --override tools/overrides.txt)
    if [[ $backend == "$pypi_backend" ]]; then
        options+=(--constraint tools/constraints.txt)
    else
        # The pins of the CUDA libraries hold for PyPI's build only. Another build pins its own.
        grep -Ev '^(nvidia-|cuda-|triton==|torchaudio==)' "$tools/constraints.txt" >"$venv/.constraints.txt"
        options+=(--constraint "$venv/.constraints.txt" --torch-backend "$backend")
    fi
    # All builds satisfy one pin, and their CUDA libraries overwrite each other's files.
    [[ $backend == "$installed_backend" ]] || options+=(--reinstall)
    (cd "$tools/.." && "$uv" pip install "${options[@]}" --editable ".[demo,test,lint]") ||
        die "uv failed with TORCH_BACKEND=$backend. With access to PyPI alone, use TORCH_BACKEND=$pypi_backend"
    echo "$backend" >"$venv/.torch_backend"
    "$venv/bin/python" -m compileall -q "$tools/../espnet_ext"
fi
install_sctk
echo "$checksum" >"$venv/.installed"
