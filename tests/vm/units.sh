# shellcheck shell=bash
# The machine, the package and the units.
units=(gpumart-node gpumart-provider)
pay_to=0x00000000000000000000000000000000c01dc01d
registry=127.0.0.1:5000
# The loop driver's control node. Opening it does nothing.
card_major=10 card_minor=237

prepare_machine() {
  same "the type of /sys/fs/cgroup" "$(stat --file-system --format %T /sys/fs/cgroup)" cgroup2fs
  same "the list of network devices" "$(find /sys/class/net/*/ -maxdepth 1 -name device)" ""
  echo '{"features": {"cdi": true}}' >/etc/docker/daemon.json
  systemctl restart docker
  same "Docker's cgroups" "$(docker info --format '{{.CgroupDriver}} {{.CgroupVersion}}')" "systemd 2"

  cat >/etc/docker/registry/config.yml <<END
version: 0.1
log: {level: warn}
http: {addr: "$registry", secret: unused}
storage:
  filesystem: {rootdirectory: /check/registry}
  maintenance: {readonly: {enabled: true}, uploadpurging: {enabled: false}}
END
  systemctl restart docker-registry
  await "the registry" curl --silent --show-error --fail "http://$registry/v2/busybox/tags/list"
  make_card
  echo "Linux $(uname -r), systemd $(systemctl show --value --property Version)," \
    "Docker $(docker version --format '{{.Server.Version}}'), $(runc --version | sed -n 1p)"
}

# A simulated card is a copy of /dev/zero, which every container may open whatever its cgroup was
# given. So here /dev/zero becomes a device that, like NVIDIA's, must be granted and has no link in
# /dev/char. Containers still get the true one.
make_card() {
  modprobe loop
  udevadm settle
  rm /dev/zero "/dev/char/$card_major:$card_minor"
  mknod --mode 666 /dev/zero c $card_major $card_minor
}

install_package() {
  local unit
  DEBIAN_FRONTEND=noninteractive apt-get -qq install /check/gpumart.deb >apt.log
  same "the node's home" "$(getent passwd gpumart | cut -d: -f6)" /var/lib/gpumart-node
  for unit in "${units[@]}"; do
    same "$unit" "$(property "$unit" UnitFileState) $(property "$unit" ActiveState)" "disabled inactive"
  done
  gpumart --version
}

verify_units() {
  same "what it says" "$(systemd-analyze verify --man=no "${units[@]/%/.service}" 2>&1 || echo "and it fails")" ""
}

start_devnet() {
  cat >/etc/systemd/system/gpumart-devnet.service <<'END'
[Service]
Environment=HOME=/root
ExecStart=gpumart devnet --json --dir /root/devnet
StandardOutput=truncate:/check/logs/devnet.json
StandardError=journal

[Install]
WantedBy=multi-user.target
END
  systemctl --quiet enable --now gpumart-devnet
  await "its ready line" grep rpc devnet.json
}

start_units() {
  local examples=/usr/share/doc/gpumart/examples
  install -D -m 644 /root/devnet/network.toml /etc/gpumart/network.toml
  install -m 644 $examples/provider.example.toml /etc/gpumart/provider.toml
  install -m 600 $examples/provider.env $examples/node.env /etc/gpumart
  # A cent a second, so that each second shows in the bill.
  sed -i 's/^price = 2\.10/price = 36/' /etc/gpumart/provider.toml
  sed -i "/^FLAGS=/s|\"\$| --simulate H100:4 --engine /run/docker.sock --internet --pay-to $pay_to\"|" \
    /etc/gpumart/provider.env
  systemctl --quiet enable --now "${units[@]}"
  await_units
  same "the count of restarts" "$(property gpumart-node NRestarts) $(property gpumart-provider NRestarts)" "0 0"
  operator wallet --provider --json >provider-wallet.json
  has provider-wallet.json '.eth | tonumber > 0'
  buyer wallet fund 1000 >/dev/null
}

# Prints the ready line of a unit's present process.
ready_line() {
  journalctl --boot --output cat "_PID=$(property "$1" MainPID)" "_SYSTEMD_UNIT=$1.service" | grep '^{.*"peer_id"'
}

await_units() {
  local unit
  for unit in "${units[@]}"; do
    await "$unit" ready_line "$unit"
  done
}

is_selling() {
  operator provide status --json >status.json && jq '.paused // empty | halt_error' status.json
}

sells_containers() {
  ready_line gpumart-provider >ready.json
  has ready.json '.runtimes | any(. == "container")'
  await "the provider to sell" is_selling
  has status.json '.paused == null and (.cards | length) == 4'
}

node_lists_provider() {
  curl --silent --show-error --fail http://127.0.0.1:7430/v1/offers | grep -F "$(jq -r .peer_id ready.json)"
}

node_serves() {
  local pid
  pid=$(property gpumart-node MainPID)
  same "its user" "$(status_of "$pid" Uid)" "$(id -u gpumart)"
  same "its capabilities and seccomp mode" "$(status_of "$pid" CapBnd) $(status_of "$pid" Seccomp)" "0000000000000000 2"
  await "/readyz" curl --silent --show-error --fail http://127.0.0.1:7430/readyz
  await "the provider's offer" node_lists_provider
  same "the count of restarts" "$(property gpumart-node NRestarts)" 0
}

# replaces_provider COMMAND…
replaces_provider() {
  local before
  before=$(property gpumart-provider MainPID)
  "$@"
  await "the provider to end" test ! -e "/proc/$before"
  await "a new provider" ready_line gpumart-provider
}

crash_provider() {
  replaces_provider systemctl kill --kill-whom main --signal KILL gpumart-provider
}

upgrade_package() {
  dpkg --install /check/gpumart.deb >>apt.log
  replaces_provider systemctl restart gpumart-provider
}

# Stand-ins for NVIDIA's services, which become ready long after all else that the provider waits for.
install_nvidia() {
  local service
  for service in nvidia-{fabricmanager,persistenced}; do
    cat >"/etc/systemd/system/$service.service" <<'END'
[Unit]
After=docker.service

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=sleep 15

[Install]
WantedBy=multi-user.target
END
  done
  systemctl --quiet enable nvidia-{fabricmanager,persistenced}
  install /check/nvidia-modprobe /usr/bin
}

come_up() {
  await_units
  sells_containers
  node_serves
}

waited_for_nvidia() {
  local service ready started
  started=$(journalctl --boot --output json --unit gpumart-provider | jq --slurp '.[0].__MONOTONIC_TIMESTAMP | tonumber')
  for service in nvidia-{fabricmanager,persistenced}.service; do
    ready=$(property "$service" ActiveEnterTimestampMonotonic)
    holds "0 < $ready && $ready <= $started"
    # Waiting for one would hide that it does not wait for the other.
    [[ " $(property gpumart-provider After) " == *" $service "* ]]
  done
}

driver_is_allowed() {
  same "what the stand-in for nvidia-modprobe could do" "$(paste -sd ' ' /run/nvidia-stand-in)" \
    "confined module nodes capability socket code"
}

stop_cleanly() {
  local unit
  systemctl stop "${units[@]}"
  for unit in "${units[@]}"; do
    same "$unit's result and exit status" "$(property "$unit" Result) $(property "$unit" ExecMainStatus)" "success 0"
  done
}

bad_flag_stays_down() {
  local unit
  sed -i.good 's/^FLAGS="/&--no-such-flag /' /etc/gpumart/*.env
  systemctl restart "${units[@]}"
  for unit in "${units[@]}"; do
    await "$unit to fail" systemctl is-failed "$unit"
    same "$unit's exit status and restarts" "$(property "$unit" ExecMainStatus) $(property "$unit" NRestarts)" "2 0"
  done
}

purge_package() {
  local file unit pids=()
  for file in /etc/gpumart/*.good; do
    mv "$file" "${file%.good}"
  done
  systemctl restart "${units[@]}"
  await_units
  for unit in "${units[@]}"; do
    pids+=("$(property "$unit" MainPID)")
  done
  dpkg --purge gpumart >>apt.log
  same "what still runs" "$(ps -o args= "${pids[@]}" || true)" ""
  for file in /var/lib/gpumart-provider/provider/{wallet.key,identity.key,ledger.sqlite} \
    /var/lib/gpumart-node/node/identity.key /etc/gpumart/provider.toml; do
    [ -s "$file" ]
  done
}

# Lingering stands for a login at the next boot.
install_login_unit() {
  buyer engine install --json >engine.json
  loginctl enable-linger root
}

# Whether the engine that answers is the login unit's, and not the process that is named.
is_units_engine() {
  local pid
  pid=$(buyer engine --json | jq --exit-status .pid) && [ "$pid" != "$1" ] &&
    grep "/$(basename "$(jq -r .login_unit engine.json)")\$" "/proc/$pid/cgroup" && echo "$pid" >engine.pid
}

login_unit_runs() {
  await "the unit's engine" is_units_engine none
  kill -KILL "$(<engine.pid)"
  await "its restart" is_units_engine "$(<engine.pid)"
}
