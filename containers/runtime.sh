#!/usr/bin/env bash
# Adds what a job needs and the base lacks. The base's own Python, torch and MPI stay as they are.
set -euo pipefail
. "$(dirname "$0")/packages.sh"

has_torch() { python3 -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))' 2>/dev/null; }

case $TORCH in
base)
  has_torch || fail "the base's python3 has no torch" "choose a base with PyTorch, or pass --build-arg TORCH=conda"
  ;;
conda)
  ! has_torch || fail "the base has a torch of its own, which another would hide" "pass --build-arg TORCH=base"
  has micromamba || fail "TORCH=conda needs micromamba in the base" "see the CPU image in docs/guides/images.md"
  micromamba create --yes --quiet --prefix /opt/torch --override-channels --channel conda-forge \
    python=3.10 'pytorch=2.6.0=cpu_generic*' 'torchvision=0.21.0=cpu*' numpy=2.2
  micromamba clean --yes --quiet --force-pkgs-dirs
  ;;
*) fail "TORCH=$TORCH is unknown" "use base or conda" ;;
esac

missing=()
has mpirun || missing+=(openmpi-bin)
has ssh || missing+=(openssh-client)
[ -x /usr/sbin/sshd ] || missing+=(openssh-server)
# The HPU emulator and torch.compile both compile C++ when they run.
has c++ || missing+=(g++)
install_packages "${missing[@]}"

# Everyone who pulls the image would share these. `hpurun worker` makes its own.
rm -f /etc/ssh/ssh_host_*
