# shellcheck shell=sh disable=SC2016,SC3028
# A SkyPilot task's first process. Arguments: SETUP RUN [UPLOAD TARGET]...
setup=$1 run=$2
shift 2

SKYPILOT_NUM_GPUS_PER_NODE=$(echo "$GPUMART_DEVICES" | tr , '\n' | wc -l)
export SKYPILOT_NUM_GPUS_PER_NODE SKYPILOT_TASK_ID="${SKYPILOT_TASK_ID:-${HOSTNAME:-task}}"
# A cluster has set these already.
export SKYPILOT_NUM_NODES="${SKYPILOT_NUM_NODES:-1}" SKYPILOT_NODE_RANK="${SKYPILOT_NODE_RANK:-0}"
export SKYPILOT_NODE_IPS="${SKYPILOT_NODE_IPS:-127.0.0.1}"
export SKYPILOT_SETUP_NODE_RANK="$SKYPILOT_NODE_RANK" SKYPILOT_SETUP_NODE_IPS="$SKYPILOT_NODE_IPS"
ln -sn "$PWD" ~/sky_workdir 2>/dev/null

while [ $# -gt 0 ]; do
  case $2 in \~/*) to=~/${2#??} ;; *) to=$2 ;; esac
  mkdir -p "$(dirname "$to")" || exit
  if [ ! -d "$1" ]; then
    cp "$1" "$to"
  elif [ -d "$to" ]; then
    cp -R "$1/." "$to"
  else
    ln -s "$1" "$to"
  fi || exit
  shift 2
done

# SkyPilot's machines have these programs, so a task that calls one does not install it.
has() { command -v "$1" >/dev/null; }
lacks() { case "$setup $run" in *"$1 "*) ! has "$1" ;; *) false ;; esac }
for program in git curl wget; do
  if lacks $program; then set -- "$@" $program; fi
done
if [ $# -gt 0 ] && has apt-get; then
  apt-get -qq update && DEBIAN_FRONTEND=noninteractive apt-get -qq install ca-certificates "$@"
fi >&2
if lacks uv && has pip; then pip install --quiet uv >&2; fi

shell=$(command -v bash || echo /bin/sh) prelude=
has sudo || prelude='sudo() { while [ "${1#-}" != "$1" ]; do shift; done; env "$@"; }; '
! has conda || prelude=$prelude'conda() { eval "$(command conda shell.posix hook)"; conda "$@"; }; '
"$shell" -c "$prelude$setup" && exec "$shell" -c "$prelude$run"
