#!/usr/bin/env bash
# A real, throw-away Kubernetes cluster on one Linux machine, without Docker
# and without an image registry. Needs root, Debian 12, cgroup v1 (or hybrid)
# and micromamba.
#
#   cluster.sh install            install the programs (once per machine)
#   cluster.sh up                 start a new, empty cluster
#   cluster.sh exec -- CMD...     run CMD on the cluster's network, with
#                                 KUBECONFIG, cluster DNS, kubectl and helm
#   cluster.sh buildah ARG...     run buildah on the cluster's image store
#   cluster.sh load-image IMAGE   copy an image to every node: the name of one
#                                 made with `buildah` above, or an archive file
#   cluster.sh freeze NODE        stop all that runs on a node, until `thaw NODE`
#   cluster.sh restart-api        kill the API server, which starts again 5 s later
#   cluster.sh down               stop everything (logs and built images stay)
#
#   CLUSTER_DIR     state directory          (default /var/tmp/splitserve-e2e)
#   CLUSTER_TOOLS   where programs go        (default $CLUSTER_DIR/tools)
#   CLUSTER_NODES   number of nodes, 1 to 9  (default 2)
#
# Layout. Each box has its own net, mount, pid, cgroup, uts and ipc namespaces:
#
#   control  10.250.0.1   etcd, apiserver, controller-manager, scheduler, CoreDNS
#   └ node-N 10.250.0.1N  containerd, kubelet, kube-proxy; pods in 10.244.N.0/24
#
# No link joins this network to the host's. Killing the first process of the
# outer pid namespace makes the kernel end every process, mount and interface.
set -euo pipefail

SELF=$(realpath "${BASH_SOURCE[0]}")
CLUSTER_DIR=$(realpath -m "${CLUSTER_DIR:-/var/tmp/splitserve-e2e}")
CLUSTER_TOOLS=$(realpath -m "${CLUSTER_TOOLS:-$CLUSTER_DIR/tools}")
CLUSTER_NODES=${CLUSTER_NODES:-2}
export CLUSTER_DIR CLUSTER_TOOLS CLUSTER_NODES

RUN=$CLUSTER_DIR/cluster-run       # one cluster's state; deleted by `down`
LOGS=$CLUSTER_DIR/cluster-logs     # one file per daemon; deleted by the next `up`
IMAGES=$CLUSTER_DIR/cluster-images # buildah's store and exported layers; kept
PKI=$RUN/pki
export KUBECONFIG=$RUN/admin.conf
export PATH=$CLUSTER_TOOLS/bin:$PATH

KUBE_VERSION=1.34.3
CONTROL_IP=10.250.0.1
POD_CIDR=10.244.0.0/16
SERVICE_CIDR=10.96.0.0/16
API_SERVICE_IP=10.96.0.1
CGROUP=e2e-cluster-$(cksum <<<"$CLUSTER_DIR" | cut -d' ' -f1)

node_ip() { echo "10.250.0.1$1"; }
node_pod_cidr() { echo "10.244.$1.0/24"; }

# -------------------------------------------------------------------- helpers

say() { printf '[%3ds] %s\n' "$SECONDS" "$*" >&2; }
die() { echo "cluster.sh: $*" >&2; exit 1; }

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

# ------------------------------------------------------------------ isolation

# Print "MOUNTPOINT TYPE OPTIONS" for each mounted cgroup hierarchy.
cgroup_mounts() { findmnt -rn -t cgroup,cgroup2 -o TARGET,FSTYPE,FS-OPTIONS; }

# Print the directory of this process's own cgroup in each hierarchy.
own_cgroups() {
  local target type options controllers path
  while read -r target type options; do
    while IFS=: read -r _ controllers path; do
      if [[ $type == cgroup2 && -z $controllers ||
        $type == cgroup && -n $controllers && ,$options, == *,$controllers,* ]]; then
        echo "$target${path%/}"
      fi
    done </proc/self/cgroup
  done < <(cgroup_mounts)
}

# sandbox CGROUP FUNCTION ARG...: replace this process by FUNCTION, run in new
# namespaces and in a new child of the current cgroup, whose limits so still
# apply. The cgroup namespace makes that child the root of all it can see.
sandbox() {
  local name=$1 parent
  shift
  for parent in $(own_cgroups); do
    mkdir -p "$parent/$name"
    if [[ -f $parent/cpuset.cpus ]]; then # a new cpuset starts out empty
      cat "$parent/cpuset.cpus" >"$parent/$name/cpuset.cpus"
      cat "$parent/cpuset.mems" >"$parent/$name/cpuset.mems"
    fi
    echo "$BASHPID" >"$parent/$name/cgroup.procs"
  done
  exec unshare --net --mount --pid --cgroup --uts --ipc --fork --kill-child \
    "$BASH" "$SELF" __inside "$@"
}

# Mount a /proc and a /sys that describe the new namespaces and through which
# no machine-wide setting can be changed.
mount_kernel_filesystems() {
  local hierarchies target type options
  hierarchies=$(cgroup_mounts)

  mount -t proc proc /proc
  mount --bind /proc/sys /proc/sys
  mount --bind /proc/sys/net /proc/sys/net # per namespace, so left writable
  mount -o remount,bind,ro /proc/sys

  umount --recursive /sys
  mount -t sysfs -o ro sysfs /sys
  mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
  while read -r target type options; do
    mkdir -p "$target"
    mount -t "$type" -o "$options" "$type" "$target"
  done <<<"$hierarchies"
}

# The kubelet sets these machine-wide sysctls unless they already hold the
# values it wants. Show it ordinary files that do.
mask_kubelet_sysctls() {
  local setting file
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 \
    kernel/panic_on_oops=1 kernel/keys/root_maxkeys=1000000 \
    kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run)
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
  done
}

# ---------------------------------------------------------------- credentials

# certificate NAME SUBJECT [ALT_NAMES]: a key pair signed by the cluster's CA.
certificate() {
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 \
    -CA "$PKI/ca.crt" -CAkey "$PKI/ca.key" -subj "$2" \
    -addext basicConstraints=critical,CA:FALSE \
    -addext keyUsage=critical,digitalSignature \
    -addext extendedKeyUsage=serverAuth,clientAuth \
    ${3:+-addext "subjectAltName=$3"} \
    -keyout "$PKI/$1.key" -out "$PKI/$1.crt" 2>>"$LOGS/openssl.log"
}

# identity NAME SUBJECT [ALT_NAMES]: a certificate, and NAME.conf that uses it.
identity() {
  certificate "$@"
  cat >"$RUN/$1.conf" <<YAML
apiVersion: v1
kind: Config
current-context: e2e
contexts: [{name: e2e, context: {cluster: e2e, user: $1}}]
clusters:
- name: e2e
  cluster: {server: "https://$CONTROL_IP:6443", certificate-authority: "$PKI/ca.crt"}
users:
- name: $1
  user: {client-certificate: "$PKI/$1.crt", client-key: "$PKI/$1.key"}
YAML
}

make_credentials() {
  local n
  mkdir -m 700 "$PKI"
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 \
    -subj /CN=e2e-ca -addext keyUsage=critical,keyCertSign,digitalSignature \
    -keyout "$PKI/ca.key" -out "$PKI/ca.crt" 2>>"$LOGS/openssl.log"
  openssl ecparam -name prime256v1 -genkey -noout -out "$PKI/service-accounts.key"
  certificate apiserver /CN=kube-apiserver \
    "IP:$CONTROL_IP,IP:$API_SERVICE_IP,DNS:kubernetes,DNS:kubernetes.default,DNS:kubernetes.default.svc,DNS:kubernetes.default.svc.cluster.local"
  identity admin /O=system:masters/CN=admin
  identity controller-manager /CN=system:kube-controller-manager
  identity scheduler /CN=system:kube-scheduler
  identity kube-proxy /CN=system:kube-proxy
  for ((n = 1; n <= CLUSTER_NODES; n++)); do
    identity "node-$n" "/O=system:nodes/CN=system:node:node-$n" "IP:$(node_ip "$n")"
  done
}

# -------------------------------------------------------------- control plane

# The first process of the cluster.
run_control() {
  local pid n
  # /proc is still the host's here, so this is our pid as the host knows it.
  read -r pid _ </proc/self/stat
  echo "$pid $(readlink /proc/self/ns/pid)" >"$RUN/init"
  mount_kernel_filesystems
  hostname control

  sysctl -qw net.ipv4.ip_forward=0
  ip link set lo up
  # A bridge without a fixed address changes it whenever a port is added.
  ip link add lan0 address 02:00:00:00:00:01 type bridge
  ip address add "$CONTROL_IP/24" dev lan0
  ip link set lan0 up
  ip route add "$SERVICE_CIDR" via "$(node_ip 1)" # ClusterIPs, for `exec`

  daemon etcd etcd --data-dir "$RUN/etcd" --logger zap --unsafe-no-fsync \
    --listen-client-urls http://127.0.0.1:2379 \
    --advertise-client-urls http://127.0.0.1:2379
  daemon apiserver supervised apiserver kube-apiserver \
    --etcd-servers http://127.0.0.1:2379 \
    --advertise-address "$CONTROL_IP" \
    --service-cluster-ip-range "$SERVICE_CIDR" \
    --authorization-mode Node,RBAC \
    --enable-admission-plugins NodeRestriction,OwnerReferencesPermissionEnforcement \
    --client-ca-file "$PKI/ca.crt" \
    --tls-cert-file "$PKI/apiserver.crt" \
    --tls-private-key-file "$PKI/apiserver.key" \
    --kubelet-certificate-authority "$PKI/ca.crt" \
    --kubelet-client-certificate "$PKI/admin.crt" \
    --kubelet-client-key "$PKI/admin.key" \
    --kubelet-preferred-address-types InternalIP \
    --service-account-issuer https://kubernetes.default.svc.cluster.local \
    --service-account-key-file "$PKI/service-accounts.key" \
    --service-account-signing-key-file "$PKI/service-accounts.key"
  wait_for 120 "the API server" kubectl get --raw /readyz

  daemon controller-manager kube-controller-manager \
    --kubeconfig "$RUN/controller-manager.conf" --leader-elect=false --secure-port 0 \
    --use-service-account-credentials --root-ca-file "$PKI/ca.crt" \
    --service-account-private-key-file "$PKI/service-accounts.key" \
    --flex-volume-plugin-dir "$RUN/flex-volumes" --pvclaimbinder-sync-period 2s
  daemon scheduler kube-scheduler \
    --kubeconfig "$RUN/scheduler.conf" --leader-elect=false --secure-port 0

  # Cluster names only: nothing is forwarded, and any other name does not exist.
  cat >"$RUN/Corefile" <<CONF
cluster.local in-addr.arpa {
  bind $CONTROL_IP
  errors
  kubernetes cluster.local in-addr.arpa {
    kubeconfig $KUBECONFIG e2e
    pods insecure
  }
}
. {
  bind $CONTROL_IP
  template ANY ANY {
    rcode NXDOMAIN
  }
}
CONF
  daemon coredns coredns -conf "$RUN/Corefile"

  for ((n = 1; n <= CLUSTER_NODES; n++)); do
    ip route add "$(node_pod_cidr "$n")" via "$(node_ip "$n")"
    daemon "node-$n" sandbox "node-$n" run_node "$n"
  done
  sleep infinity & # as pid 1, stay to reap orphans
  wait
}

# ---------------------------------------------------------------------- nodes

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

# --------------------------------------------------------------------- images

# One archive, in `docker save` format, with localhost/pause:1 (which holds
# each pod's namespaces) and localhost/busybox:1 (handy in tests).
make_builtin_images() {
  local dir=$RUN/builtin-images applet digest
  mkdir -p "$dir"/root/{bin,etc}
  mkdir -m 1777 "$dir/root/tmp"
  cp /bin/busybox "$dir/root/bin/"
  for applet in $(/bin/busybox --list | grep -vx busybox); do
    ln -s busybox "$dir/root/bin/$applet"
  done
  tar -C "$dir/root" -cf "$dir/layer.tar" .
  digest=$(sha256sum "$dir/layer.tar" | cut -d' ' -f1)

  image_config() {
    cat <<JSON
{"architecture": "$(dpkg --print-architecture)", "os": "linux",
 "config": {"Env": ["PATH=/bin"], "Cmd": $1},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$digest"]}}
JSON
  }
  image_config '["sleep", "inf"]' >"$dir/pause.json"
  image_config '["sh"]' >"$dir/busybox.json"
  cat >"$dir/manifest.json" <<JSON
[{"Config": "pause.json", "RepoTags": ["localhost/pause:1"], "Layers": ["layer.tar"]},
 {"Config": "busybox.json", "RepoTags": ["localhost/busybox:1"], "Layers": ["layer.tar"]}]
JSON
  tar -C "$dir" -cf "$dir.tar" manifest.json pause.json busybox.json layer.tar
}

# buildah with its own store, its mounts kept from the host, and RUN steps in a
# plain chroot on the host's network.
cmd_buildah() {
  BUILDAH_ISOLATION=chroot unshare --mount buildah --storage-driver overlay \
    --root "$IMAGES/store" --runroot "$IMAGES/run" "$@"
}

cmd_load_image() {
  local image=${1:?usage: cluster.sh load-image IMAGE} oci=$IMAGES/oci node manifest tmp imports=()
  init_pid >/dev/null || die "the cluster is not up"
  if [[ -f $image ]]; then
    for node in "$RUN"/node-?; do node_ctr "$node" images import "$image"; done
    return
  fi
  [[ $image == localhost/*:* ]] || die "not a file, nor like localhost/NAME:TAG: $image"

  # Export to a directory that keeps its layers between calls, then send each
  # node only the layers it lacks: a new top layer on a large base is quick.
  # (`buildah push` would compress every layer again on each call.)
  unshare --mount skopeo copy --quiet --dest-oci-accept-uncompressed-layers \
    "containers-storage:[overlay@$IMAGES/store+$IMAGES/run]$image" "oci:$oci:$image"
  tmp=$(mktemp -d -p "$RUN")
  jq --arg name "$image" \
    '.manifests |= map(select(.annotations["org.opencontainers.image.ref.name"] == $name))' \
    "$oci/index.json" >"$tmp/index.json"
  manifest=$(jq -r '.manifests[0].digest' "$tmp/index.json")
  jq -r --arg manifest "$manifest" '$manifest, .config.digest, .layers[].digest' \
    "$oci/blobs/${manifest/://}" | sort -u >"$tmp/needed"
  for node in "$RUN"/node-?; do
    node_ctr "$node" content list --quiet | sort | comm -23 "$tmp/needed" - |
      sed 's|^sha256:|blobs/sha256/|' >"$tmp/${node##*/}"
    tar -c -C "$tmp" index.json -C "$oci" oci-layout -T "$tmp/${node##*/}" |
      node_ctr "$node" images import - &
    imports+=($!)
  done
  for node in "${imports[@]}"; do wait "$node"; done
  rm -r "$tmp"
}

# ------------------------------------------------------------------- commands

check_machine() {
  local other="docs/kubernetes.md shows how to run the tests on kind instead"
  command -v apt-get >/dev/null || die "needs Debian 12; $other"
  [[ $(stat -fc %T /sys/fs/cgroup) == tmpfs ]] || die "needs cgroup v1 (or hybrid); $other"
  [[ -x $CLUSTER_TOOLS/bin/kubelet ]] || command -v micromamba >/dev/null ||
    die "needs micromamba on PATH, to install Kubernetes from conda-forge; $other"
}

cmd_install() {
  check_machine
  local packages=(containerd runc containernetworking-plugins iptables conntrack
    iproute2 procps openssl jq busybox-static buildah skopeo mmdebstrap)
  if [[ $(dpkg-query -W -f '${db:Status-Status}\n' "${packages[@]}" 2>&1 | sort -u) != installed ]]; then
    say "installing Debian packages"
    apt-get -o DPkg::Lock::Timeout=300 update -qq
    DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 \
      install -y -qq --no-install-recommends "${packages[@]}" >/dev/null
  fi
  if [[ $(kubelet --version 2>/dev/null) != *"v$KUBE_VERSION"* ]]; then
    say "installing Kubernetes $KUBE_VERSION into $CLUSTER_TOOLS"
    micromamba create -y -q -p "$CLUSTER_TOOLS" -c conda-forge \
      kubernetes-{server,node,client}="$KUBE_VERSION" kubernetes-helm=4.2 etcd=3.4 coredns
  fi
  say "installed"
}

nodes_ready() {
  [[ $(kubectl get nodes --no-headers | grep -cw Ready) == "$CLUSTER_NODES" &&
    -z $(kubectl get nodes -o 'jsonpath={.items[*].spec.taints}') ]]
}

await_cluster() {
  wait_for 120 "the API server" kubectl get --raw /readyz
  say "API server ready"
  wait_for 120 "the nodes" nodes_ready
  wait_for 60 "the default service account" kubectl get serviceaccount default
  wait_for 60 "cluster DNS" getent hosts kubernetes.default.svc.cluster.local
  wait_for 60 "kube-proxy" kubectl --server "https://$API_SERVICE_IP" \
    --request-timeout 1s get --raw /readyz
}

cmd_up() {
  [[ $CLUSTER_NODES == [1-9] ]] || die "CLUSTER_NODES must be 1 to 9"
  [[ -x $CLUSTER_TOOLS/bin/kubelet ]] || die "run 'cluster.sh install' first"
  case $CLUSTER_DIR/ in
    /run/* | /var/lib/* | /var/log/*) die "nodes cannot see $CLUSTER_DIR; set CLUSTER_DIR" ;;
  esac
  ((${#CLUSTER_DIR} <= 70)) || die "CLUSTER_DIR is too long for a socket path"
  ! init_pid >/dev/null || die "already up; run 'cluster.sh down' first"

  cmd_down # whatever a killed cluster left behind
  rm -rf "$LOGS"
  mkdir -p "$RUN" "$LOGS"
  make_credentials
  make_builtin_images
  cat >"$RUN/resolv.conf" <<CONF
nameserver $CONTROL_IP
search default.svc.cluster.local svc.cluster.local cluster.local
options ndots:5
CONF

  trap cmd_down EXIT # leave nothing running after a failed start
  own_cgroups | sed "s|\$|/$CGROUP|" >"$RUN/cgroups"
  setsid --fork "$BASH" "$SELF" __inside sandbox "$CGROUP" run_control \
    </dev/null >"$LOGS/control.log" 2>&1
  wait_for 10 "the namespaces" init_pid
  (cmd_exec "$BASH" "$SELF" __inside await_cluster)
  trap - EXIT
  say "up, with $CLUSTER_NODES node(s)"
}

# Only the network and resolv.conf change, and CMD replaces this process, so
# paths, signals and the exit status behave as usual.
cmd_exec() {
  local pid
  [[ ${1:-} == -- ]] && shift
  (($#)) || die "usage: cluster.sh exec -- CMD..."
  pid=$(init_pid) || die "the cluster is not up"
  export KUBECACHEDIR=$RUN/kubectl-cache
  # shellcheck disable=SC2016
  exec nsenter --target "$pid" --net unshare --mount \
    sh -c 'mount --bind "$0" /etc/resolv.conf && exec "$@"' "$RUN/resolv.conf" "$@"
}

set_freezer() {
  [[ $1 == node-[1-9] ]] || die "not a node: $1"
  echo "$2" >"$(grep freezer "$RUN/cgroups")/$1/freezer.state"
}
cmd_freeze() { set_freezer "${1:-}" FROZEN; }
cmd_thaw() { set_freezer "${1:-}" THAWED; }

cmd_restart_api() {
  local pid
  pid=$(init_pid) || die "the cluster is not up"
  nsenter --target "$pid" --pid kill -KILL "$(<"$RUN/apiserver.pid")"
}

remove_cgroups() {
  local dir busy=0
  while read -r dir; do
    [[ -d $dir ]] || continue
    # A test may have frozen a node, and a frozen process cannot die.
    find "$dir" -name freezer.state -exec sh -c 'echo THAWED >"$1"' sh {} \;
    find "$dir" -depth -type d -exec rmdir {} + || busy=1
  done <"$RUN/cgroups"
  return "$busy"
}

cmd_down() {
  local pid
  if pid=$(init_pid); then kill -KILL "$pid"; fi
  # A cgroup can be removed only once it is empty, so this also waits for exit.
  if [[ -f $RUN/cgroups ]]; then wait_for 60 "the cluster to stop" remove_cgroups; fi
  rm -rf --one-file-system "$RUN"
}

usage() { sed -n '2,/^$/{/^# Layout/q;s/^# \?//p}' "$SELF"; }

main() {
  local command=${1:-help}
  shift || true
  case $command in
    install | up | exec | buildah | load-image | freeze | thaw | restart-api | down)
      ((EUID == 0)) || die "must run as root; docs/kubernetes.md shows how to run the tests on kind instead"
      "cmd_${command//-/_}" "$@"
      ;;
    __inside) "$@" ;; # how this script calls itself in new namespaces
    help | -h | --help) usage ;;
    *) usage >&2; exit 2 ;;
  esac
}

main "$@"
