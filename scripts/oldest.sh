#!/usr/bin/env bash
# Install the lowest versions that pyproject.toml allows into .oldest, and run pytest there.
# Usage: scripts/oldest.sh [PYTEST'S ARGUMENT]...
set -euo pipefail
cd "$(dirname "$0")/.."

uv=$(command -v uv || echo .uv/bin/uv)
if [ "$(cat .oldest/.installed 2>/dev/null)" != "$(cksum <pyproject.toml)" ]; then
  echo "Installing the oldest versions into .oldest. This downloads about 3 GB." >&2
  "$uv" venv --quiet --clear --python .venv/bin/python .oldest
  "$uv" pip install --quiet --python .oldest/bin/python --compile-bytecode \
    --resolution lowest-direct --editable .
  "$uv" pip install --quiet --python .oldest/bin/python --compile-bytecode \
    hypothesis pytest pytest-xdist webdataset
  cksum <pyproject.toml >.oldest/.installed
fi
PATH=$PWD/.oldest/bin:$PATH exec pytest "$@"
