# shellcheck shell=bash
# Starting the daemons, and waiting for them. Sourced by cluster.sh.

# wait_for SECONDS WHAT CMD...: retry CMD until it succeeds.
wait_for() {
  local deadline=$((SECONDS + $1)) what=$2
  shift 2
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || die "timed out waiting for $what; see $LOGS"
    sleep 0.3
  done
}

# daemon NAME CMD...: run CMD in the background, logging to NAME.log.
daemon() {
  local name=$1
  shift
  "$@" </dev/null >>"$LOGS/$name.log" 2>&1 &
}

# supervised NAME CMD...: run CMD again whenever it ends, with its pid in NAME.pid.
supervised() {
  while true; do
    "${@:2}" &
    echo $! >"$RUN/$1.pid"
    wait $! || sleep 5
  done
}

# Print the pid of the cluster's first process; fail if it is not running.
# Pids get reused, so the recorded pid namespace has to match as well.
init_pid() {
  local pid ns
  [[ -s $RUN/init ]] && read -r pid ns <"$RUN/init" &&
    [[ $(readlink "/proc/$pid/ns/pid") == "$ns" ]] && echo "$pid"
}
