#!/usr/bin/env bash
# Resolves setup.py's requirements into tools/constraints.txt, for Python 3.11 to 3.13. Existing pins are kept.
# Arguments go to `uv pip compile`: --upgrade refreshes every pin, and --upgrade-package NAME refreshes one.
set -euo pipefail
# shellcheck source=tools/bootstrap.sh
. "$(dirname "$0")/bootstrap.sh"
python=$(find_python)
uv=$(find_uv "$python")
cd "$tools/.."
"$uv" pip compile --quiet pyproject.toml --all-extras --universal --python "$python" --python-version 3.11 \
    --override tools/overrides.txt --no-annotate --custom-compile-command tools/lock.sh \
    --output-file tools/constraints.txt "$@"
