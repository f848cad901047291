# shellcheck shell=bash
# etcd, the API server, its controllers and DNS. Sourced by cluster.sh.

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
