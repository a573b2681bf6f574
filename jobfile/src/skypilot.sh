# shellcheck shell=sh disable=SC2016,SC3013,SC3028
# Makes the machine that a SkyPilot task expects. Arguments: SETUP RUN [UPLOAD TARGET]...
# It writes the scripts to files and then replaces itself, so that `ps` shows none of their text.
# A sweep's lease runs it many times, in one folder, and GPUMART_PARTS names the parts to do.
parts=${GPUMART_PARTS:-mounts setup run} task=/tmp/sky_task
mkdir -p /tmp || exit
[ -n "${GPUMART_PARTS-}" ] || task=$(mktemp -d /tmp/sky_task.XXXXXX) || exit
mkdir -p "$task/first" "$task/last" || exit
setup=$1 run=$2
shift 2
case $parts in *mounts*) ;; *) set -- ;; esac
case $parts in *setup*) ;; *) setup= ;; esac
case $parts in *run*) ;; *) run= ;; esac
has() { command -v "$1" >/dev/null; }

gpus=$(echo "$GPUMART_DEVICES" | tr , '\n' | wc -l)
export SKYPILOT_NUM_GPUS_PER_NODE="$gpus" SKYPILOT_SETUP_NUM_GPUS_PER_NODE="$gpus"
export SKYPILOT_TASK_ID="${SKYPILOT_TASK_ID:-${HOSTNAME:-task}}" SKYPILOT_USER=gpumart SKYPILOT_INTERNAL_JOB_ID=1
export SKYPILOT_CLUSTER_INFO="{\"cluster_name\": \"$SKYPILOT_TASK_ID\", \"cloud\": \"gpumart\", \"region\": null, \"zone\": null}"
# A cluster has set these already.
export SKYPILOT_NUM_NODES="${SKYPILOT_NUM_NODES:-1}" SKYPILOT_NODE_RANK="${SKYPILOT_NODE_RANK:-0}"
export SKYPILOT_NODE_IPS="${SKYPILOT_NODE_IPS:-127.0.0.1}"
export SKYPILOT_SETUP_NODE_RANK="$SKYPILOT_NODE_RANK" SKYPILOT_SETUP_NODE_IPS="$SKYPILOT_NODE_IPS"
export LANG="${LANG:-C.UTF-8}" DEBIAN_FRONTEND=noninteractive USER="${USER:-$(id -un 2>/dev/null)}"
[ -w "$HOME" ] || { export HOME="$task/home" && mkdir -p "$HOME"; }
if [ ~/sky_workdir -ef . ]; then cd ~/sky_workdir || exit; else ln -sn "$PWD" ~/sky_workdir 2>/dev/null; fi
mkdir -p ~/sky_logs ~/.ssh

while [ $# -gt 0 ]; do
  case $2 in \~*) to=$HOME${2#?} ;; *) to=$2 ;; esac
  mkdir -p "$(dirname "$to")" || exit
  if [ "$1" != "${1%/}" ]; then
    # A bucket's folder has to stay in the work folder. A folder that the image has there must be empty.
    { [ ! -d "$to" ] || rmdir "$to"; } && ln -s "${1%/}" "$to"
  elif [ -d "$1" ] && [ -d "$to" ]; then
    find "$1" -mindepth 1 -maxdepth 1 -exec sh -c 'cp -a "$@" "$0"' "$to" {} + && rm -rf "$1"
  else
    mv "$1" "$to"
  fi || exit
  shift 2
done

# These are programs, and not shell functions, so that scripts and pip find them too.
# program PLACE TEXT: in TEXT, `real` runs the program that this one stands for.
program() {
  cat >"$task/$1" <<END
#!/bin/sh
name=${1#*/} others=\$(echo "\$PATH" | tr : '\\n' | grep -vF "$task/${1%/*}" | tr '\\n' :)
real() { exec "\$(PATH=\${others%:} command -v "\$name" || echo "/usr/bin/\$name")" "\$@"; }
$2
END
  chmod +x "$task/$1"
}
# No process of a job can gain rights, so a real sudo works only for root.
has sudo && [ "$(id -u)" = 0 ] || program first/sudo '
while case ${1-} in -u | -g | --user | --group) shift 2 ;; --) shift && false ;; -*) shift ;; *) false ;; esac do :; done
[ $# = 0 ] || exec env "$@"'
if has apt-get; then
  for name in apt apt-get; do
    program "first/$name" 'case " $* " in *" install "*)
  ls /var/lib/apt/lists/*Packages* >/dev/null 2>&1 || PATH=$others apt-get -qq update >&2 ;;
esac
real "$@"'
  done
  for pair in curl gcc git jq nc=netcat-openbsd patch pip=python3-pip pip3=python3-pip rsync ssh=openssh-client socat unzip wget; do
    has "${pair%=*}" || program "last/${pair%=*}" "apt-get -qq -y install ca-certificates ${pair#*=} >&2 </dev/null; real \"\$@\""
  done
fi
# SkyPilot's machines have an environment active, which `uv pip` needs.
has uv || program last/uv 'PATH=$others command -v uv >/dev/null || pip install --quiet uv >&2
[ "${1-}" != pip ] || [ -n "${VIRTUAL_ENV-}" ] || [ -d .venv ] || export UV_SYSTEM_PYTHON=1
real "$@"'
export PATH="$task/first:$PATH:$HOME/.local/bin:$task/last"

# As under SkyPilot, bash is interactive, since most ~/.bashrc files return at once otherwise. What
# it says of having no terminal is dropped, and it ends at SIGTERM once its command has.
cat >"$task/start" <<'END'
trap 'exit 143' TERM
if [ -n "${BASH_VERSION-}" ]; then set +Hm +o history; fi
sky_folder=$PWD
if [ -r ~/.bashrc ]; then command . ~/.bashrc; fi
cd "$sky_folder"
if command -v conda >/dev/null; then
  set -a
  sky_conda=$(dirname "$(dirname "${CONDA_EXE:-$(command -v conda)}")")/etc/profile.d/conda.sh
  if [ -r "$sky_conda" ]; then . "$sky_conda"; else eval "$(command conda shell.posix hook)"; fi
  set +a
fi
END
printf 'exec 2>&9 9>&-; . %s/start\n%s\n' "$task" "$setup" >"$task/1"
printf 'exec 2>&9 9>&-; . %s/start\n%s\n' "$task" "$run" >"$task/2"
if has bash; then shell='bash --norc -i'; else shell='sh'; fi
cat >"$task/0" <<END
${setup:+$shell $task/1 9>&2 2>/dev/null </dev/null && }exec $shell $task/2 9>&2 2>/dev/null
END
exec sh "$task/0"
