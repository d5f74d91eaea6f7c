#!/usr/bin/env bash
# Say which system packages are missing for MuJoCo to draw without a screen.
# With --install, install them with apt.
set -euo pipefail
PATH=$PATH:/sbin:/usr/sbin

libraries=$(ldconfig -p 2>/dev/null) || exit 0
has() { [[ $libraries == *"$1"* ]]; }

missing=()
has libEGL.so.1 || missing+=(libegl1)
has libOpenGL.so.0 || missing+=(libopengl0)
# NVIDIA's driver draws by itself. Otherwise Mesa does, on the CPU.
if ! has libEGL_nvidia.so.0; then
  has libEGL_mesa.so.0 || missing+=(libegl-mesa0)
  has libgallium || compgen -G '/usr/lib*/dri/swrast_dri.so' >/dev/null ||
    compgen -G '/usr/lib/*/dri/swrast_dri.so' >/dev/null || missing+=(libgl1-mesa-dri)
fi
[ ${#missing[@]} -gt 0 ] || exit 0

as_root=()
[ "$(id -u)" = 0 ] || as_root=(sudo)
if [ "${1:-}" = --install ]; then
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --yes --no-install-recommends "${missing[@]}" >/dev/null
else
  echo "Meta-World and LIBERO need system packages to draw. All else works without them." >&2
  echo "On Debian or Ubuntu: ${as_root[*]:+sudo }apt install ${missing[*]}" >&2
fi
