#!/usr/bin/env bash
# Install robowb into .venv with uv, at the versions in constraints.txt.
# Usage: [DRIVER_CUDA=12] scripts/setup.sh [EXTRA]...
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

# Print the CUDA version of NVIDIA's driver, such as 12, if it is too old for the pinned torch.
# A machine without a driver, such as a cluster's login node, keeps what another has found.
old_cuda() {
  local pinned found=${DRIVER_CUDA:-}
  pinned=$(sed -n 's/^cuda-toolkit==\([0-9]*\).*/\1/p' constraints.txt)
  [ -n "$found" ] || found=$(nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9]*\).*/\1/p') || true
  [ -n "$found" ] || found=$(cat .venv/.old-cuda 2>/dev/null) || true
  [[ ${found%%.*} =~ ^[0-9]*$ ]] || fail "DRIVER_CUDA is $found. Give a version such as 12."
  if [ -n "$found" ] && [ "${found%%.*}" -lt "$pinned" ]; then echo "${found%%.*}"; fi
}

extras=$(IFS=,; echo "$*")
stamp=".venv/.installed-${extras:-plain}"
cuda=$(old_cuda)
wanted="$PWD $(cat pyproject.toml constraints.txt | cksum)${cuda:+ $cuda}"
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
install() {
  "$uv" pip install --quiet --python .venv/bin/python --compile-bytecode \
    --editable ".${extras:+[$extras]}" "$@"
}

of_torch='^(torch|torchvision|torchcodec|triton|nvidia-[a-z0-9-]*|cuda-[a-z-]*)=='
if [ "$cuda" != "$(cat .venv/.old-cuda 2>/dev/null)" ]; then
  # Two builds of torch have one version number, and their CUDA packages have the same files.
  stale=$("$uv" pip freeze --quiet --python .venv/bin/python | grep -E "$of_torch" | cut -d= -f1) || true
  [ -z "$stale" ] || "$uv" pip uninstall --quiet --python .venv/bin/python $stale
  rm -f .venv/.installed-*
  echo "$cuda" >.venv/.old-cuda
fi

if [ -z "$cuda" ]; then
  install --constraints constraints.txt
else
  echo "NVIDIA's driver runs only CUDA $cuda, so this installs a torch that is built for that." >&2
  others=.venv/constraints.txt
  grep -Ev "$of_torch|^(setuptools|sympy)==" constraints.txt >$others
  [ "$cuda" -ge 12 ] && backend=cu126 || backend=cu118
  if ! install --constraints $others --torch-backend $backend 2>.venv/torch-index.log; then
    [ "$cuda" -ge 12 ] || fail "$(cat .venv/torch-index.log)" \
      "Only PyTorch's own index has a torch for CUDA $cuda. Reach that, or update the driver."
    echo "PyTorch's own index has failed (see .venv/torch-index.log). Taking torch 2.10, the" \
      "last that PyPI has for CUDA 12." >&2
    install --constraints $others 'torch<2.11' --constraints <(echo 'torchcodec<0.11')
  fi
fi
echo "$wanted" >"$stamp"
