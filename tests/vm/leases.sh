# shellcheck shell=bash
# shellcheck disable=SC2016 # The dollars in quotes are the jobs'.
# Leases, as their buyer and as the kernel see them.
: "${registry:?}" "${pay_to:?}" "${card_major:?}" "${card_minor:?}"
leases=/var/lib/gpumart-provider/provider/leases
escrow=0x4020074e9dF2ce1deE5A9C1b5c3f541D02a10003
# A lease has one of four cards, and so a quarter of the one processor.
cpu_share=0.25 most_processes=512

is_offered() {
  [ "$(buyer offers --json --gpu H100 | jq length)" -gt 0 ]
}

# start NAME ARGS…: `gpumart run` in the background, into NAME.json, NAME.log and NAME.code.
start() {
  await "an offer" is_offered
  (
    code=0
    buyer run --json --gpu H100 --budget 50 --name "$1" --out "$1" "${@:2}" >"$1.json" 2>"$1.log" || code=$?
    echo $code >"$1.code"
  ) &>/dev/null &
}

# start_script NAME SCRIPT [FLAGS…]
start_script() {
  start "$1" --no-upload --image "$registry/busybox" "${@:3}" -- sh -c "$2"
}

# finish NAME EXIT_CODE END_REASON
finish() {
  await "the end of $1" test -s "$1.code"
  [ "$(<"$1.code")" = "$2" ] || tail -n 5 "$1.log"
  same "its exit code" "$(<"$1.code")" "$2"
  has "$1.json" ".end_reason == \"$3\""
}

# await_line NAME LINE
await_line() {
  await "'$2' from $1" sh -c 'tail -n 5 "$1.log"; grep -qx "$2" "$1.log" || [ -s "$1.code" ]' sh "$1" "$2"
  grep -qx "$2" "$1.log" || same "the end of $1's log" "$(tail -n 5 "$1.log")" "$2"
}

lease_of() {
  buyer ps --all --json | jq --exit-status --raw-output --arg name "$1" '.[] | select(.name == $name).lease'
}

# Prints an address's millionths of USDC, straight from the chain.
balance() {
  local answer
  answer=$(jq --arg data "0x70a08231000000000000000000000000${1#0x}" \
    '{jsonrpc: "2.0", id: 1, method: "eth_call", params: [{to: .token, data: $data}, "latest"]}' devnet.json |
    curl --silent --show-error --fail --json @- "$(jq -r .rpc devnet.json)" | jq --exit-status --raw-output .result)
  echo $((answer))
}

balances() {
  local address
  for address in "$(buyer wallet --json | jq -r .address)" "$pay_to" $escrow; do
    balance "$address"
  done | paste -sd ' '
}

# moved FILE CHARGED: since the balances in FILE, that many millionths went from buyer to provider.
moved() {
  local buyers providers escrows
  read -r buyers providers escrows <"$1"
  same "what the buyer, the provider and the escrow have" "$(balances)" \
    "$((buyers - $2)) $((providers + $2)) $escrows"
}

start_long_job() {
  local lease
  balances >long.balances
  # It opens its device anew for each line.
  start_script long '
    read began _ </proc/uptime
    n=0
    until [ -e stop ]; do
      for node in /dev/gpumart-*; do true <$node && device=opens || device=refused; done
      echo line $((n += 1)) $device
      sleep 0.5
    done
    read ended _ </proc/uptime
    echo $n $began $ended >tally' --memory 256MiB
  await_line long "line 3 opens"
  lease=$(lease_of long)
  echo "$lease" >long.lease
  docker inspect --format '{{.State.Pid}}' "gpumart-$lease" >long.pid
}

device_opens() {
  same "the number of the device that it opened" \
    "$(buyer exec long -- sh -c 'true <$(echo /dev/gpumart-*) && stat -c %t:%T /dev/gpumart-*')" \
    "$(printf %x:%x "$card_major" "$card_minor")"
}

device_is_guarded() {
  local said scope
  device_opens
  # When systemd sets a cgroup up again, it keeps only the grants that it was told of.
  scope=$(basename "$(cut -d: -f3 "/proc/$(<long.pid)/cgroup")")
  systemctl show --property DeviceAllow "$scope" >grants.log
  grep -qx "DeviceAllow=/dev/char/$card_major:$card_minor rwm" grants.log
  said=$(docker run --rm --network none --volume /dev/zero:/card "$registry/busybox" sh -c 'true </card' 2>&1 || true)
  same "what a container with the node and no grant is told" "${said##*: }" "Operation not permitted"
}

limits_are_set() {
  local cgroup
  cgroup=/sys/fs/cgroup$(cut -d: -f3 "/proc/$(<long.pid)/cgroup")
  [[ $cgroup == */docker-*.scope ]]
  same memory.max "$(<"$cgroup/memory.max")" $((256 << 20))
  same memory.swap.max "$(<"$cgroup/memory.swap.max")" 0
  same "cpu.max, as a share" "$(awk '{ print $1 / $2 }' "$cgroup/cpu.max")" $cpu_share
  same pids.max "$(<"$cgroup/pids.max")" $most_processes
}

firewall_is_set() {
  nft list table inet "gpumart_$(<long.lease)" >firewall.log
  grep -q 'hook forward' firewall.log
}

# outlives COMMAND…: the same container prints on to its buyer, and the provider still has its lease.
outlives() {
  local lines
  "$@"
  await "the provider" ready_line gpumart-provider
  sells_containers
  has status.json "[.leases[].lease] == [\"$(<long.lease)\"]"
  lines=$(grep -ao 'line [0-9]* ' "$leases/$(<long.lease)/log" | wc -l)
  holds "$lines >= 3"
  await_line long "line $((lines + 3)) opens"
  same "its first process" "$(docker inspect --format '{{.State.Pid}}' "gpumart-$(<long.lease)")" "$(<long.pid)"
}

finish_long_job() {
  local lines
  touch "$leases/$(<long.lease)/work/stop"
  finish long 0 exited
  read -r lines _ <long/tally
  diff <(seq --format 'line %g opens' "$lines") <(grep '^line ' long.log)
  echo "$lines lines"
}

bill_fits_clock() {
  local began ended seconds
  read -r _ began ended <long/tally
  seconds=$(jq .seconds long.json)
  echo "it ran for $(jq -n "($ended - $began) * 100 | round / 100") s, and was billed for $seconds"
  # The meter rounds up, and also counts the shell's start and end.
  holds "$ended - $began <= $seconds && $seconds <= $ended - $began + 2"
  has long.json '(.charged | tonumber * 100 | round) == .seconds'
}

millionths_charged() {
  jq --exit-status '.charged | tonumber * 1e6 | round' "$1"
}

bill_is_on_chain() {
  local charged
  charged=$(millionths_charged long.json)
  holds "$charged > 0"
  moved long.balances "$charged"
  echo "$(jq -r .charged long.json) USDC"
}

processor_is_limited() {
  local share throttled
  start_script busy '
    sample() { echo $(cut -d" " -f1 /proc/uptime) $(awk "/^(usage_usec|nr_throttled) /{print \$2}" /sys/fs/cgroup/cpu.stat); }
    while :; do :; done &
    echo $(sample; sleep 5; sample) >samples
    kill $!'
  finish busy 0 exited
  read -r share throttled < <(awk '{ print ($5 - $2) / 1e6 / ($4 - $1), $6 - $3 }' busy/samples)
  echo "it used $share of the processor, and was held back $throttled times"
  holds "$throttled > 0 && $share <= $cpu_share * 1.1"
}

processes_are_limited() {
  local peak refused
  # A shell that cannot fork exits, so the outer one forks only once.
  start_script forks '
    (n=0; while [ $((n += 1)) -le 600 ]; do sleep 999 & done)
    read peak </sys/fs/cgroup/pids.peak
    read _ refused </sys/fs/cgroup/pids.events
    echo $peak $refused >counts'
  finish forks 0 exited
  read -r peak refused <forks/counts
  echo "of 600 processes it had $peak at most"
  holds "$peak == $most_processes && $refused > 0"
}

kills_for_memory() {
  dmesg | grep -c 'constraint=CONSTRAINT_MEMCG.*oom_memcg=/system.slice/docker-.*task=tail' || true
}

# Zeros come from /dev/full, since /dev/zero stands for the card here.
memory_is_limited() {
  local before
  before=$(kills_for_memory)
  start_script hog 'dd if=/dev/full of=/dev/null bs=32M count=1 && echo half fits && exec tail /dev/full' --memory 64MiB
  finish hog 137 memory_limit
  grep -qx 'half fits' hog.log
  grep -q 'killed for using more than its 64 MiB' hog.log
  same "the kernel's count of such kills" "$(kills_for_memory)" $((before + 1))
}

# systemd can be set to stop a whole scope for one such kill.
only_the_hog_dies() {
  start_script parent 'tail /dev/full; echo child $?; sleep 3; exit 7' --memory 64MiB
  finish parent 7 memory_limit
  grep -qx 'child 137' parent.log
}

wasi_runs() {
  local folder worker job filters
  balances >wasi.balances
  start wasi /check/sleep.wat -- 20
  await_line wasi asleep
  folder=$leases/$(lease_of wasi)
  worker=$(jq .pid "$folder/status.json")
  same "the worker's cgroup" "$(<"/proc/$worker/cgroup")" 0::/system.slice/gpumart-provider.service
  filters=$(status_of "$(property gpumart-provider MainPID)" Seccomp_filters)
  job=$(grep -lx "PPid:.$worker" /proc/[0-9]*/status | cut -d / -f 3)
  holds "$filters > 0 && $(status_of "$job" Seccomp_filters) > $filters"
  same "the job's capabilities" "$(status_of "$job" CapEff)" 0000000000000000
  same "the worker's log" "$(<"$folder/worker.log")" ""
  systemctl restart gpumart-provider
  kill -0 "$worker"
  finish wasi 0 exited
  same "its output" "$(grep -Ex 'asleep|awake' wasi.log | paste -sd ' ')" "asleep awake"
  has wasi.json '20 <= .seconds and .seconds <= 22'
  moved wasi.balances $(($(jq .seconds wasi.json) * 10000))
}

leftovers() {
  docker ps --all --format '{{.Names}}'
  { docker network ls --format '{{.Name}}' && nft list tables && ls /run/cdi; } | grep gpumart || true
  pgrep --list-full --full '^[^ ]*gpumart worker' || true
}

is_clear() {
  ! leftovers | grep .
}

nothing_is_left() {
  await "the provider" ready_line gpumart-provider
  await "containers, bridges, firewalls, CDI specs and workers to go" is_clear
}

prepare_reboot() {
  install_nvidia
  balances >cut.balances
  await "an offer" is_offered
  cut -d' ' -f1 /proc/uptime >cut.began
  buyer rent --json --gpu H100 --name cut --image "$registry/busybox" >cut.json 2>cut.log
  buyer exec cut -- sh -c '(trap "sleep 4; echo saved >saved; exit" TERM; while :; do sleep 1; done) >/dev/null 2>&1 & sleep 5'
}

is_settled() {
  buyer ps --all --json | jq --exit-status '.[] | select(.name == "cut" and .state == "ended" and .charged)' >cut.json
}

cut_lease_is_settled() {
  local down
  await "its receipt" is_settled
  down=$(journalctl --boot -1 --lines 1 --output json | jq '.__MONOTONIC_TIMESTAMP | tonumber / 1e6')
  jq -r '"\(.end_reason), \(.seconds) s, \(.charged) USDC"' cut.json
  has cut.json ".end_reason == \"provider_failed\" and 5 <= .seconds and .seconds <= $down - $(<cut.began)"
  same "what its job saved at the reboot" "$(cat "$leases/$(jq -r .lease cut.json)/work/saved")" saved
  moved cut.balances "$(millionths_charged cut.json)"
  nothing_is_left
}

# Puts the leases and Docker's storage on one ext4 with project quotas.
move_to_quotas() {
  systemctl stop gpumart-provider docker.socket docker
  mount --mkdir -o loop,prjquota /check/quota.img /srv/quota
  mkdir /srv/quota/leases
  mount --bind /srv/quota/leases $leases
  echo '{"features": {"cdi": true}, "data-root": "/srv/quota/docker"}' >/etc/docker/daemon.json
  systemctl start docker gpumart-provider
  await "the provider" ready_line gpumart-provider
  sells_containers
}

kernel_holds_the_disk_limit() {
  move_to_quotas
  echo given >given
  await "an offer" is_offered
  buyer rent --gpu H100 --name quota --disk 16MiB --image "$registry/busybox" &>quota.log
  buyer cp given quota:
  same "what 10 MiB in /work, and 10 more in the image's /tmp, are told" \
    "$(buyer exec quota -- sh -c 'fallocate -l 10M a && echo fits; fallocate -l 10M /tmp/b 2>&1; rm /tmp/b' | sed 's/.*: //')" \
    $'fits\nDisk quota exceeded'
  # Should the measure have seen that file, the lease has ended already.
  buyer down quota >>quota.log 2>&1
  start_script resumed 'cat given; rm a; cat /dev/full >/tmp/c' --disk 16MiB --resume quota
  finish resumed 137 disk_limit
  grep -qx given resumed.log
}
