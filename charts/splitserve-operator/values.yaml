# The operator's image, built from containers/operator.Containerfile. Required.
image: ""
imagePullSecrets: []

# One acts, and the others wait for its Lease.
replicas: 2

# Defaults for services that do not set spec.runtime. Changing them restarts routers, but no worker that serves.
runtime:
  # Built from containers/runtime.Containerfile. Required.
  image: ""
  # gpu or cpu; it must match how that image was built.
  accelerator: gpu

# Folders of the nodes that services may mount, with file:// or a hostPath volume.
# Whoever may write an InferenceService can then read and change what is in them.
allowedHostPaths: []

# What else services may use: host-network, rdma, service-account=NAMESPACE/NAME and gateway=NAMESPACE/NAME.
# A * in a name stands for any text.
allow: []

# The namespaces to watch, with a Role in each. With none, it watches the whole cluster, with a ClusterRole.
namespaces: []

# A PodMonitor for the operator's own metrics, if the cluster has the Prometheus Operator.
podMonitor:
  enabled: false
  labels: {}

# A ConfigMap with a Grafana dashboard of all services. Grafana's sidecar finds it by these labels.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
  # Where the sidecar looks, if that is not the release's namespace.
  namespace: ""

# A PrometheusRule with alerts for all services and the operator, if the cluster has the Prometheus Operator.
alerts:
  enabled: false
  labels: {}
  # Alerts to leave out, by their names in files/alerts.yaml.
  omit: []

# How often every service is checked even though no event came.
resyncSeconds: 60

resources:
  requests: {cpu: 50m, memory: 160Mi}
  limits: {memory: 512Mi}
nodeSelector: {}
tolerations: []
