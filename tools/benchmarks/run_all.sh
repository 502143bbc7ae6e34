#!/usr/bin/env bash
# Runs every race against a peer and prints a JSON object for each: run_all.sh [cpu|cuda]. With cuda, the CUDA tests come first.
set -euo pipefail
cd "$(dirname "$0")"
device=${1:-cpu}
../install.sh
python=$PWD/../venv/bin/python
"$python" -c "import faiss, ctranslate2, pyctcdecode, liger_kernel" 2>/dev/null ||
    PATH=$PATH:$PWD/../.bootstrap/bin uv pip install --quiet --no-deps --python "$python" --requirements peers.txt

[[ $device == cpu ]] || ../test.sh -m cuda >&2
for step in tokenize kmeans train decode ctc_search rover; do
    "$python" "bench_$step.py" --device "$device" --json
done
