#!/bin/bash
# Converted from an sbatch file by hpurun. To change the job, change that file and convert it again.

# Kubernetes signals only a Pod's first process, and stops all others when that one ends. So this process runs
# the script as a child, passes signals on, waits for every launch, and fails if one of them has failed.
if [ "${1-}" != --supervised ]; then
  hpurun_state=$(mktemp -d) && mkdir "$hpurun_state/running" || exit
  running() { ls "$hpurun_state/running"; }
  bash "$0" --supervised "$hpurun_state" "$@" &
  script=$! stopped=
  trap 'stopped=1; @STOP@ 2>/dev/null' TERM INT
  while kill -0 $script 2>/dev/null; do wait $script; done
  wait $script
  status=$?
  [ $status = 0 ] && [ -s "$hpurun_state/failed" ] && read -r status <"$hpurun_state/failed"
  [ -n "$stopped" ] || kill $(running) 2>/dev/null
  flock "$hpurun_state/running" true
  rm -rf "$hpurun_state" 2>/dev/null
  exit "$status"
fi
hpurun_state=$2
shift 2

# `hpurun run`, with a run folder for each call.
try_launch() {
  local - step=1 signal run
  set +eux
  until mkdir "$hpurun_state/$step" 2>/dev/null; do [ -d "$hpurun_state" ] || exit; step=$((step + 1)); done
  (
    exec 9<"$hpurun_state/running" && flock --shared 9 && : >"$hpurun_state/running/$BASHPID"
    [ -z "$@OUT@" ] || export @OUT@=$@OUT@/step-$step
    unset MASTER_ADDR WORLD_SIZE RANK LOCAL_RANK
    exec "${HPURUN:-hpurun}" run "$@"
  ) <&0 &
  run=$!
  # So that `must_launch ... & kill $!` reaches the ranks.
  [ $BASHPID = $$ ] || for signal in TERM USR1 USR2; do trap "hpurun_killed=1; kill -$signal $run" $signal; done
  while kill -0 $run 2>/dev/null; do wait $run; done
  rm -f "$hpurun_state/running/$run"
  wait $run
}
# Like try_launch, but a failure makes the job fail, even if later commands succeed.
must_launch() {
  try_launch "$@" && return
  set -- $?
  [ -n "${hpurun_killed-}" ] || [ ! -d "$hpurun_state" ] || echo "$1" >>"$hpurun_state/failed"
  return "$1"
}
last_launch() { must_launch "$@"; exit; }
