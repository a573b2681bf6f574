# shellcheck shell=bash
# A real cluster of one node, `rig`, which says that it has four H100s, or with
# GPUMART_TEST_MAKER=amd, four MI300Xs. There is no controller
# manager, so nothing evicts pods, taints nodes or collects garbage unasked. As on k3s, a pod gets
# its cards only with the RuntimeClass `nvidia`. cluster/nvidia-runtime says how to break that, and
# cluster/network_policy.py how network policies are enforced.
#
#   KUBECONFIG                 the administrator's
#   GPUMART_TEST_KUBECONFIG    the service account of deploy/kubernetes/rights.yaml
: "${rig_engines:?}" "${rig_state:?}" "${rig_scripts:?}"
rig_api=https://127.0.0.1:6443

# write_kubeconfig FILE TOKEN
write_kubeconfig() {
  cat >"$1" <<END
apiVersion: v1
kind: Config
current-context: rig
clusters: [{name: rig, cluster: {server: "$rig_api", certificate-authority: "$rig_state/api/apiserver.crt"}}]
users: [{name: rig, user: {token: "$2"}}]
contexts: [{name: rig, context: {cluster: rig, user: rig}}]
END
}

start_control_plane() {
  openssl genrsa -out "$rig_state/accounts.key" 2048 2>/dev/null
  echo admin,admin,admin,system:masters >"$rig_state/tokens.csv"
  serve etcd etcd --data-dir /run/etcd --unsafe-no-fsync --log-level warn
  serve api kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir "$rig_state/api" \
    --bind-address 127.0.0.1 --advertise-address 192.168.77.2 --service-cluster-ip-range 10.96.0.0/24 \
    --token-auth-file "$rig_state/tokens.csv" --authorization-mode RBAC \
    --service-account-issuer "$rig_api" --service-account-key-file "$rig_state/accounts.key" \
    --service-account-signing-key-file "$rig_state/accounts.key" \
    --disable-admission-plugins TaintNodesByCondition --kubelet-preferred-address-types InternalIP
  await "the API server" --insecure --oauth2-bearer admin $rig_api/readyz
  write_kubeconfig "$KUBECONFIG" admin
  serve scheduler kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0
}

start_node() {
  mkdir -p /etc/cni/net.d /var/lib/kubelet
  mount -t tmpfs tmpfs /var/log
  # Volumes and their measure need a plain folder.
  mkdir "$rig_state/kubelet"
  mount --bind "$rig_state/kubelet" /var/lib/kubelet
  mount --make-rshared /
  in_far ip route add 10.244.0.0/24 via 192.168.77.2
  cat >/etc/cni/net.d/10-rig.conflist <<END
{"cniVersion": "1.0.0", "name": "rig", "plugins": [{"type": "ptp",
  "ipam": {"type": "host-local", "ranges": [[{"subnet": "10.244.0.0/24"}]], "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
  cat >"$rig_state/containerd.toml" <<END
version = 2
root = "$rig_state/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$GPUMART_TEST_REGISTRY/pause"
restrict_oom_score_adj = true
cni.bin_dir = "$rig_engines/kubernetes/usr/lib/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia]
runtime_type = "io.containerd.runc.v2"
options.BinaryName = "$rig_scripts/cluster/nvidia-runtime"
END
  serve containerd containerd --config "$rig_state/containerd.toml"
  # The kubelet asks it once, and exits if it is not ready.
  await_that containerd grep --quiet --no-messages "containerd successfully booted" \
    "$GPUMART_TEST_ENGINE_LOGS/containerd.log"

  # The kubelet would set these for the whole machine.
  local setting
  for setting in kernel/panic=10 kernel/panic_on_oops=1 vm/overcommit_memory=1 vm/panic_on_oom=0 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    echo "${setting#*=}" >"$rig_state/${setting//[\/=]/-}"
    mount --bind "$rig_state/${setting//[\/=]/-}" "/proc/sys/${setting%=*}"
  done
  cat >"$rig_state/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
oomScoreAdj: 0
maxOpenFiles: 20000
failSwapOn: false
makeIPTablesUtilChains: false
evictionHard: {memory.available: 1Mi}
imageGCHighThresholdPercent: 100
END
  serve kubelet kubelet --config "$rig_state/kubelet.yaml" --kubeconfig "$KUBECONFIG" \
    --hostname-override rig --node-ip 192.168.77.2
}

rig_maker=${GPUMART_TEST_MAKER:-nvidia}

start_plugins() {
  local grpc=$rig_engines/grpc/usr/lib
  serve network-policy python3 "$rig_scripts/cluster/network_policy.py" \
    $rig_api "$rig_state/api/apiserver.crt" admin
  # The kubelet clears this folder as it starts.
  await_that "the kubelet" test -S /var/lib/kubelet/device-plugins/kubelet.sock
  serve device-plugin env PYTHONPATH="$grpc/python3/dist-packages" \
    LD_LIBRARY_PATH="$grpc/$(uname -m)-linux-gnu" python3 -B "$rig_scripts/cluster/device_plugin.py" "$rig_maker"
  await_that "the device plugin" test -S "/var/lib/kubelet/device-plugins/$rig_maker.sock"
  await_that "network policies" test -e /run/network-policy.applied
}

start_kubernetes() {
  PATH=$rig_engines/kubernetes/bin:$PATH
  export KUBECONFIG=$rig_state/admin.yaml GPUMART_TEST_KUBECONFIG=$rig_state/provider.yaml
  export KUBECACHEDIR=$rig_state/kubectl
  start_control_plane
  start_node
  start_plugins
  await "the node" --insecure --oauth2-bearer admin $rig_api/api/v1/nodes/rig
  {
    kubectl apply --filename "$rig_scripts/../../deploy/kubernetes/rights.yaml"
    kubectl create serviceaccount default --namespace gpumart-leases
    kubectl create serviceaccount default
    kubectl create --filename - <<<'{"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass",
      "metadata": {"name": "nvidia"}, "handler": "nvidia"}'
    kubectl wait node/rig --for condition=Ready --timeout 60s
    case $rig_maker in
      amd) kubectl label node rig pool=real amd.com/gpu.{device-id=74a1,vram=192G} ;;
      *) kubectl label node rig pool=real nvidia.com/gpu.{product=NVIDIA-H100-80GB-HBM3,memory=81559} ;;
    esac
    kubectl wait node/rig --for "jsonpath={.status.allocatable.$rig_maker\.com/gpu}=4" --timeout 60s
  } >/dev/null
  write_kubeconfig "$GPUMART_TEST_KUBECONFIG" "$(kubectl create token provider --namespace gpumart --duration 24h)"
}
