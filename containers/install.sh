#!/usr/bin/env bash
# install.sh FOLDER...: builds hpurun and its engine against this image's Python and MPI, and puts them in each FOLDER.
# The image recipe runs it, and so does the install Job of `hpurun submit`.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
. "$here/packages.sh"
: "${1:?usage: install.sh FOLDER...}"
profile=${PROFILE:-release}

bash "$here/toolchain.sh"
export PATH="$PATH:${CARGO_HOME:-$HOME/.cargo}/bin"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# Not the source tree's own target folder, which its owner could not clean up after root.
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$work/target}
PYO3_PYTHON=$(command -v python3) || fail "the image has no python3" "use an image with PyTorch"
export PYO3_PYTHON
cargo build --locked --manifest-path "$here/../Cargo.toml" --profile "$profile" -p hpurun -p hpurun-torch

# Programs that work are not replaced by ones that do not.
cp "$CARGO_TARGET_DIR/${profile/#dev/debug}"/{hpurun,hpurun-torch} "$work/"
bash "$here/verify.sh" "$work"
for folder; do
  mkdir -p "$folder"
  for program in hpurun-torch hpurun; do
    # Renamed into place, since a running job may be using the old one, and another install may be under way.
    new=$(mktemp "$folder/.$program.XXXXXX")
    install "$work/$program" "$new"
    mv -f "$new" "$folder/$program"
  done
  echo "installed hpurun and hpurun-torch in $folder"
done
