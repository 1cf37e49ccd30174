#!/bin/bash
# Converted from an sbatch file by hpurun. To change the job, change that file and convert it again.

# Kubernetes signals only a Pod's first process, and stops all others when that one ends. So this process runs
# the script as a child, passes signals on, waits for every launch, and fails if one of them has failed.
if [ "${1-}" != --supervised ]; then
  hpurun_state=$(mktemp -d) && mkdir "$hpurun_state/running" || exit
  running() { ls "$hpurun_state/running"; }
  # A child in the background would ignore these two signals.
  (trap - INT QUIT; exec bash "$0" --supervised "$hpurun_state" "$@") &
  script=$! stopped=
  trap 'stopped=1; @STOP@ 2>/dev/null' TERM INT
  while kill -0 $script 2>/dev/null; do wait $script; done
  wait $script
  status=$?
  # As under Slurm, what the script leaves running is ended, and does not count.
  [ -n "$stopped" ] || for run in $(running); do kill $run 2>/dev/null && echo "^$run " >>"$hpurun_state/ended"; done
  flock "$hpurun_state/running" touch "$hpurun_state/ended" "$hpurun_state/failed"
  [ $status != 0 ] || read -r _ status < <(grep -vf "$hpurun_state/ended" "$hpurun_state/failed")
  rm -rf "$hpurun_state" 2>/dev/null
  exit "${status:-0}"
fi
hpurun_state=$2
shift 2

# launch RECORD LAUNCHERS ARG...: `hpurun run ARG...` in the place of those launchers, with a run folder of its own.
# A failure is added to the file RECORD.
hpurun_launch() {
  local - hpurun_number=1 hpurun_step=0 hpurun_signal hpurun_run hpurun_killed=
  set +eux
  flock --shared 9
  until mkdir "$hpurun_state/$hpurun_number" 2>/dev/null; do [ -d "$hpurun_state" ] || exit; ((hpurun_number++)); done
  [[ $2 != srun* ]] || until mkdir "$hpurun_state/srun-$hpurun_step" 2>/dev/null; do
    [ -d "$hpurun_state" ] || exit; ((hpurun_step++))
  done
  # Output that goes to a file or another command gets no prefixes, since the script may read it.
  [ /dev/stdout -ef /proc/$PPID/fd/1 ] || set -- "$1" "$2,redirected" "${@:3}"
  (
    : >"$hpurun_state/running/$BASHPID"
    [ -z "$@OUT@" ] || export @OUT@=$@OUT@/step-$hpurun_number
    @REPLACES@=$2,step=$hpurun_step exec "${HPURUN:-hpurun}" run "${@:3}"
  ) <&0 &
  hpurun_run=$!
  # So that `must_launch ... & kill $!` reaches the ranks.
  [ $BASHPID = $$ ] || for hpurun_signal in TERM USR1 USR2; do
    trap "hpurun_killed=1; kill -$hpurun_signal $hpurun_run" $hpurun_signal
  done
  while kill -0 $hpurun_run 2>/dev/null; do wait $hpurun_run; done
  rm -f "$hpurun_state/running/$hpurun_run"
  wait $hpurun_run
  set -- "$1" $?
  [ $2 = 0 ] || [ -n "$hpurun_killed" ] || echo "$hpurun_run $2" >>"$1"
  return $2
} 9<"$hpurun_state/running"
# A failure makes the job fail, even if later commands succeed.
must_launch() { hpurun_launch "${hpurun_record:-$hpurun_state/failed}" "$@"; }
# The script deals with a failure itself: that of a launch, or of the launches in one of its functions.
try_launch() { hpurun_launch /dev/null "$@"; }
try_function() { hpurun_record=/dev/null "$@"; }
signal_launches() { kill -$1 $(ls "$hpurun_state/running"); }
# After `exec`, the program gets the script's signals.
last_launch() { @RELAY@must_launch "$@"; exit; }
