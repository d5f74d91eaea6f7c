#!/usr/bin/env bash
# Run a command with Quarto on PATH: your own, else conda-forge's package in .quarto-env, else
# the quarto-cli package from PyPI, which downloads Quarto as it is installed.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH="$PWD/.venv/bin:$PATH"

if command -v quarto >/dev/null; then
  exec "$@"
elif command -v micromamba >/dev/null; then
  [ -x .quarto-env/bin/quarto ] || micromamba create -qy -p "$PWD/.quarto-env" -c conda-forge quarto
  exec micromamba run -p "$PWD/.quarto-env" "$@"
fi
"$(command -v uv || echo .uv/bin/uv)" pip install --quiet --python .venv/bin/python quarto-cli
exec "$@"
