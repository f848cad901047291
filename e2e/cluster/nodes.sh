# shellcheck shell=bash
# containerd, the kubelet and kube-proxy of each node. Sourced by cluster.sh.

write_node_config() {
  local n=$1 dir=$RUN/node-$1
  mkdir -p "$dir/cni"

  cat >"$dir/containerd.toml" <<TOML
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[grpc]
  address = "$dir/containerd.sock"
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:1"
  # Lowering an OOM score needs CAP_SYS_RESOURCE, and would put pods ahead of
  # the rest of the machine.
  restrict_oom_score_adj = true
  disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "/usr/lib/cni"
  conf_dir = "$dir/cni"
TOML

  cat >"$dir/cni/10-pods.conflist" <<JSON
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "subnet": "$(node_pod_cidr "$n")"}
}]}
JSON

  cat >"$dir/kubelet.yaml" <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://$dir/containerd.sock
authentication: {x509: {clientCAFile: "$PKI/ca.crt"}}
tlsCertFile: $PKI/node-$n.crt
tlsPrivateKeyFile: $PKI/node-$n.key
clusterDomain: cluster.local
clusterDNS: [$CONTROL_IP]
resolvConf: ""
syncFrequency: 10s # which is how soon a changed Secret reaches a pod
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
volumePluginDir: /var/lib/kubelet/flex-volumes
# The disk is the host's, however full, and a deleted image cannot be pulled.
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}
YAML

  cat >"$dir/kube-proxy.yaml" <<YAML
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
clientConnection: {kubeconfig: "$RUN/kube-proxy.conf"}
mode: iptables
clusterCIDR: $POD_CIDR
oomScoreAdj: 0
# Zero means "leave it alone": the table's size is machine-wide.
conntrack: {maxPerCore: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}
YAML
}

# The first process of node N.
run_node() {
  local n=$1 dir=$RUN/node-$1 peer

  # Until /proc is replaced, pid 1 in it is the control plane's first process.
  nsenter --net=/proc/1/ns/net ip link add "node-$n" type veth peer name eth0 netns "$$"
  nsenter --net=/proc/1/ns/net ip link set "node-$n" master lan0 up
  ip link set lo up
  ip address add "$(node_ip "$n")/24" dev eth0
  ip link set eth0 up
  ip route add default via "$CONTROL_IP" # a dead end, but ClusterIPs need a route
  for ((peer = 1; peer <= CLUSTER_NODES; peer++)); do
    ((peer == n)) || ip route add "$(node_pod_cidr "$peer")" via "$(node_ip "$peer")"
  done

  mount_kernel_filesystems
  hostname "node-$n"
  sysctl -qw net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1
  # The kubelet, containerd and CNI have paths under these three built in.
  mkdir -p "$dir/lib" "$LOGS/node-$n"
  mount -t tmpfs -o mode=755 tmpfs /run
  mount --bind "$dir/lib" /var/lib
  mount --bind "$LOGS/node-$n" /var/log
  mask_kubelet_sysctls
  mount --bind /dev/null /dev/kmsg # the host's OOM kills are not this node's
  mount --make-rshared /           # among this node's own namespaces only

  write_node_config "$n"
  daemon "node-$n-containerd" containerd --config "$dir/containerd.toml"
  wait_for 60 containerd test -S "$dir/containerd.sock"
  node_ctr "$dir" images import "$RUN/builtin-images.tar"
  daemon "node-$n-kubelet" kubelet --config "$dir/kubelet.yaml" \
    --kubeconfig "$RUN/node-$n.conf" --node-ip "$(node_ip "$n")"
  daemon "node-$n-kube-proxy" kube-proxy --config "$dir/kube-proxy.yaml"
  wait
}

# node_ctr NODE_DIR ARG...: containerd's client, on the kubelet's images.
node_ctr() { ctr --address "$1/containerd.sock" --namespace k8s.io "${@:2}"; }
