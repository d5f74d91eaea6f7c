#!/usr/bin/env bash
# Install robowb, without extras or pins, into a new environment outside the checkout, and use it.
# Usage: scripts/try_install.sh wheel|git
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
uv=$(command -v uv || echo "$root/.uv/bin/uv")
top=$(mktemp -d)
trap 'rm -rf "$top"' EXIT
mkdir "$top/mon étude"
cd "$top/mon étude"

case ${1:-} in
wheel)
  "$uv" build --quiet --python "$root/.venv/bin/python" --wheel --out-dir "$top/dist" "$root"
  source=$(echo "$top"/dist/*.whl)
  ;;
git) source="robowb @ git+file://${root// /%20}@$(git -C "$root" rev-parse HEAD)" ;;
*) echo "Usage: scripts/try_install.sh wheel|git" >&2 && exit 2 ;;
esac
echo "Installing $source"
"$uv" venv --quiet --python "$root/.venv/bin/python" "$top/venv"
"$uv" pip install --quiet --compile-bytecode --python "$top/venv/bin/python" "$source"

unset PYTHONPATH "${!ROBOWB_@}"
export PATH="$top/venv/bin:$PATH" ROBOWB_CACHE_DIR="$top/cache" XDG_STATE_HOME="$top/state"
refused() { # with exit code 2, and with the first argument in its message
  local code=0
  "${@:2}" 2>"$top/said" </dev/null || code=$?
  [ $code = 2 ] && grep -F -- "$1" "$top/said" || { cat "$top/said" && false; }
}

robowb demo
test -s papermill_runs/demo/report.html

names=$(cd "$root/nbs" && ls train/*.ipynb tutorials/*.ipynb reports/*.ipynb)
for file in $names; do
  name=${file%.ipynb}
  robowb new "copies/$name" --from "${name#train/}" >/dev/null
  cmp <(jupytext --quiet --to py -o - "copies/$file") <(jupytext --quiet --to py -o - "$root/nbs/$file")
done
robowb run copies/train/babyai.ipynb -p preset smoke >/dev/null
refused 'pip install "robowb[transformers] @' robowb run vla -p preset smoke
refused 'pip install "robowb[lerobot] @' robowb run lerobot -p preset smoke
python -c 'import importlib.metadata as found; found.distribution("lerobot_policy_robowb")'

# A method that was defined in a cell loads in a new process, without its notebook.
robowb new idea
robowb run idea.ipynb --nproc 2 --out idea
rm idea.ipynb
python -c '
import robowb, sys, torch
assert robowb.__file__.startswith(sys.prefix), robowb.__file__
action = robowb.Run("idea").load()(torch.tensor([0.0, 0.0, 0.5, 0.0]))
assert action[0] > 0.5, action'
XDG_STATE_HOME="$top/another account" refused "add --trust" robowb eval idea
echo "The install from $1 works."
