# shellcheck shell=bash
# Starts a session's servers. They end with it.
: "${rig_engines:?}" "${rig_state:?}" "${rig_kind:?}" "${rig_scripts:?}"
rig_servers=()

# serve NAME COMMAND…
serve() {
  "${@:2}" >"$GPUMART_TEST_ENGINE_LOGS/$1.log" 2>&1 &
  rig_servers+=($!)
  disown
}

all_running() {
  local server
  for server in "${rig_servers[@]}"; do
    [ -d "/proc/$server" ] || return 1
  done
}

# await NAME CURL_ARGS…: until the server answers.
await() {
  await_that "$1" curl --silent --fail --max-time 5 --output /dev/null "${@:2}"
}

# await_that NAME COMMAND…: until the command succeeds.
await_that() {
  local deadline=$((SECONDS + 120))
  until "${@:2}"; do
    if ! all_running || [ $SECONDS -ge $deadline ]; then
      echo "with-engine: gave up waiting for $1. The logs end:" >&2
      tail -n 20 "$GPUMART_TEST_ENGINE_LOGS"/*.log >&2
      exit 2
    fi
    sleep 0.1
  done
}

start_far_site() {
  mkdir "$rig_state/site"
  printf hello >"$rig_state/site/hello"
  truncate --size 32M "$rig_state/site/big"
  serve site in_far "$rig_engines/tools/bin/busybox" httpd -f -p 8080 -h "$rig_state/site"
}

# A real S3 server, and a stand-in for Hugging Face. Tests wait for them, so that no others need to.
start_far_storage() {
  local far=198.51.100.7
  mkdir "$rig_state/s3" "$GPUMART_TEST_MODELS"
  cat >"$rig_state/s3.json" <<END
{"identities": [
  {"name": "owner", "actions": ["Admin", "Read", "List", "Write"],
   "credentials": [{"accessKey": "owner", "secretKey": "owner-sesame"}]},
  {"name": "reader", "actions": ["Read", "List"],
   "credentials": [{"accessKey": "reader", "secretKey": "reader-sesame"}]}
]}
END
  serve s3 in_far "$rig_engines/s3/bin/weed" server -dir "$rig_state/s3" -ip 127.0.0.1 \
    -master.telemetry=false -master.volumeSizeLimitMB 1000 -volume.port 8079 -volume.max 1000 \
    -volume.minFreeSpace 0 -s3 -s3.config "$rig_state/s3.json" -s3.localSocket /run/s3.sock \
    -s3.port.iceberg 0 -filer.localSocket /run/filer.sock
  serve s3-proxy in_far python3 "$rig_scripts/faulty_proxy.py" $far:9000 127.0.0.1:8333
  serve model-hub in_far python3 "$rig_scripts/model_hub.py" $far:9001 $far:9002 \
    "$GPUMART_TEST_MODELS"
  serve model-cdn in_far python3 "$rig_scripts/faulty_proxy.py" $far:9002 $far:9001
}

# start_registry NAME ADDRESS [SETTING]: read-only, since every session shares the storage.
start_registry() {
  cat >"$rig_state/$1.yml" <<END
version: 0.1
log: {level: warn}
http: {addr: "$2", secret: unused}
storage:
  filesystem: {rootdirectory: "$rig_engines/registries/$1"}
  maintenance: {readonly: {enabled: true}, uploadpurging: {enabled: false}}
${3:-}
END
  serve "$1-registry" docker-registry serve "$rig_state/$1.yml"
}

# start_docker HAS_CONTAINERD_STORE [WRAPPER…]: the wrapper runs containerd.
start_docker() {
  local remapped=
  if [ "$1" = false ]; then
    remapped=daemon
    echo daemon:500000:65536 | tee /etc/subuid >/etc/subgid
  fi
  # Left to dockerd, containerd would make /opt/containerd on the machine.
  cat >"$rig_state/containerd.toml" <<END
version = 2
root = "$rig_state/containerd"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
END
  cat >"$rig_state/daemon.json" <<END
{
  "hosts": ["$DOCKER_HOST"],
  "containerd": "/run/containerd/containerd.sock",
  "data-root": "$rig_state/docker",
  "exec-opts": ["native.cgroupdriver=cgroupfs"],
  "init-path": "$rig_engines/docker/usr/bin/tini-static",
  "features": {"cdi": true, "containerd-snapshotter": $1},
  "userns-remap": "$remapped",
  "cdi-spec-dirs": ["$GPUMART_TEST_CDI"],
  "runtimes": {"other-runc": {"path": "$rig_engines/tools/usr/sbin/runc"}}
}
END
  serve containerd "${@:2}" containerd --config "$rig_state/containerd.toml"
  serve engine dockerd --config-file "$rig_state/daemon.json"
}

start_docker_containerd() {
  local prefix=$rig_engines/docker-containerd
  if [ ! -e "$prefix/.recipe" ]; then
    echo "with-engine: run scripts/install-test-engines first" >&2
    exit 2
  fi
  PATH=$prefix/usr/bin:$prefix/usr/sbin:$PATH
  # Docker 29 sets no limit either: containers inherit the one that systemd gives containerd.
  start_docker true prlimit --nofile=1024:
}

# start_podman PREFIX RUNC
start_podman() {
  local prefix=$1 runc=$2
  mkdir /etc/containers
  echo '{"default": [{"type": "insecureAcceptAnything"}]}' >/etc/containers/policy.json
  # Docker allows plain HTTP on loopback by itself.
  printf '[[registry]]\nlocation = "%s"\ninsecure = true\n' \
    "$GPUMART_TEST_REGISTRY" "$GPUMART_TEST_PRIVATE_REGISTRY" "$GPUMART_TEST_HUB" \
    >/etc/containers/registries.conf
  # root has a login there, which no buyer may get the use of.
  mkdir -p /run/containers/0
  printf '{"auths": {"%s": {"auth": "%s"}}}' "$GPUMART_TEST_PRIVATE_REGISTRY" \
    "$(printf tester:open-sesame | base64)" >/run/containers/0/auth.json
  cat >/etc/containers/storage.conf <<END
[storage]
driver = "overlay"
graphroot = "$rig_state/podman"
runroot = "/run/containers/storage"
END
  cat >/etc/containers/containers.conf <<END
[containers]
log_driver = "k8s-file"
init_path = "$rig_engines/podman-4/usr/bin/catatonit"
# Podman's defaults are above the hard limits of a sandboxed machine.
default_ulimits = ["nofile=$(ulimit -Hn):$(ulimit -Hn)", "nproc=$(ulimit -Hu):$(ulimit -Hu)"]

[network]
network_backend = "netavark"

[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
# Podman 4 reads it from this table.
init_path = "$rig_engines/podman-4/usr/bin/catatonit"
image_copy_tmp_dir = "$rig_state"
conmon_path = ["$prefix/bin/conmon"]
# conda-forge has no aardvark-dns, so Podman 5 borrows Debian's.
helper_binaries_dir = ["$prefix/lib/podman", "$rig_engines/podman-4/usr/lib/podman"]
runtime = "runc"

[engine.runtimes]
runc = ["$runc"]
other-runc = ["$runc"]
END
  # conda-forge's build would look under its own prefix.
  serve engine env CONTAINERS_CONF=/etc/containers/containers.conf \
    CONTAINERS_STORAGE_CONF=/etc/containers/storage.conf \
    CONTAINERS_REGISTRIES_CONF=/etc/containers/registries.conf \
    "$prefix/bin/podman" system service --time 0 "$DOCKER_HOST"
}

# When a container names any limit, Podman 4 forgets default_ulimits and asks for its own again.
start_podman_4() {
  cat >"$rig_state/runc" <<END
#!/bin/sh
for word; do
  [ "\${last-}" != --bundle ] || sed -Ei \\
    's/(RLIMIT_(NOFILE|NPROC)"),"hard":[0-9]+,"soft":[0-9]+/\\1,"hard":4096,"soft":4096/g' \\
    "\$word/config.json"
  last=\$word
done
exec "$rig_engines/tools/usr/sbin/runc" "\$@"
END
  chmod +x "$rig_state/runc"
  start_podman "$rig_engines/podman-4/usr" "$rig_state/runc"
}

start_servers() {
  case $rig_kind in
    docker) start_docker false ;;
    docker-containerd) start_docker_containerd ;;
    podman) start_podman "$rig_engines/podman" "$rig_engines/podman/bin/runc" ;;
    podman-4) start_podman_4 ;;
  esac
  start_far_site
  start_far_storage
  start_registry open "$GPUMART_TEST_REGISTRY"
  # shellcheck disable=SC2016 # This is the bcrypt hash of open-sesame.
  echo 'tester:$2b$04$ETx5Ss5TI0btbUG7bJqj3.F/.mcfIoBJx3cmcHeE9r5vsXuUaELB6' >"$rig_state/htpasswd"
  start_registry private "$GPUMART_TEST_PRIVATE_REGISTRY" \
    "auth: {htpasswd: {realm: test, path: \"$rig_state/htpasswd\"}}"
  serve hub python3 "$rig_scripts/hub.py" "$GPUMART_TEST_HUB" "$GPUMART_TEST_REGISTRY"

  await "the far site" http://198.51.100.7:8080/hello
  await "the registry" "http://$GPUMART_TEST_REGISTRY/v2/"
  await "the private registry" --user tester:open-sesame "http://$GPUMART_TEST_PRIVATE_REGISTRY/v2/"
  await "the hub" "http://$GPUMART_TEST_HUB/control/library"
  if [ "$rig_kind" = kubernetes ]; then
    start_kubernetes
  else
    await "$rig_kind" --unix-socket "$GPUMART_TEST_ENGINE" http://localhost/_ping
  fi
}
