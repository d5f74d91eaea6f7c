#!/usr/bin/env bash
# Install robowb into .venv with uv, at the versions in constraints.txt.
# Usage: scripts/setup.sh [EXTRA]...
set -euo pipefail
cd "$(dirname "$0")/.."

UV_VERSION=0.13.15

suitable() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 12))' >/dev/null 2>&1; }

# Print a Python 3.12 or later: $PYTHON, else one on PATH, else one of pyenv's.
find_python() {
  local candidate pyenv_root=${PYENV_ROOT:-$HOME/.pyenv}
  if [ -n "${PYTHON:-}" ]; then
    suitable "$PYTHON" && echo "$PYTHON"
    return
  fi
  for candidate in python3.12 python3.13 python3 python python3.14 \
    "$pyenv_root"/versions/3.1[2-9]*/bin/python; do
    if suitable "$candidate"; then
      "$candidate" -c 'import sys; print(sys.executable)'
      return
    fi
  done
  return 1
}

# Print the path of uv. Without one on PATH, a private copy goes into .uv.
find_uv() {
  command -v uv && return
  if [ ! -x .uv/bin/uv ]; then
    echo "Installing uv $UV_VERSION into .uv" >&2
    { "${1:-python3}" -m venv --clear .uv && .uv/bin/pip install --quiet "uv==$UV_VERSION"; } >&2 ||
      return 1
  fi
  echo .uv/bin/uv
}

fail() { printf '%s\n' "$@" >&2; exit 2; }

extras=$(IFS=,; echo "$*")
stamp=".venv/.installed-${extras:-plain}"
wanted="$PWD $(cat pyproject.toml constraints.txt | cksum)"
if [ -x .venv/bin/robowb ] && [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ]; then
  exit 0
fi

python=$(find_python) || python=
if [ -n "${PYTHON:-}" ] && [ -z "$python" ]; then
  fail "PYTHON=$PYTHON is not Python 3.12 or later. Name another, or unset it to let setup search."
fi
uv=$(find_uv "$python") ||
  fail "uv is not on PATH and could not be installed with pip." \
    "Install uv (https://docs.astral.sh/uv/), or Python's venv module (apt install python3-venv)."

if ! suitable .venv/bin/python; then
  # With no interpreter of our own to name, uv looks among its own and downloads one if it can.
  "$uv" venv --quiet --clear --python "${python:-3.12}" .venv ||
    fail "robowb needs Python 3.12 or later, and none was found on PATH, in pyenv or by uv." \
      "Get one with 'uv python install 3.12', 'pyenv install 3.12' or your package manager," \
      "or name one: make setup PYTHON=/path/to/python3.12"
fi

size=
[ -x .venv/bin/robowb ] || size=" This downloads about 3 GB, most of it torch."
echo "Installing robowb${extras:+[$extras]} into .venv.$size" >&2
# Without bytecode, every kernel and rank would compile torch again as it starts.
"$uv" pip install --quiet --python .venv/bin/python --compile-bytecode \
  --constraints constraints.txt --editable ".${extras:+[$extras]}"
echo "$wanted" >"$stamp"
