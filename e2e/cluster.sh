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

say() { printf '[%3ds] %s\n' "$SECONDS" "$*" >&2; }
die() { echo "cluster.sh: $*" >&2; exit 1; }

for part in "${SELF%/*}"/cluster/*.sh; do
  # shellcheck disable=SC1090
  source "$part"
done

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
