# shellcheck shell=bash
# The cluster's CA, and a certificate for each component. Sourced by cluster.sh.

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
