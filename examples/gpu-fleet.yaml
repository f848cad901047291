# A service on a shared cluster of H100s with InfiniBand: autoscaled, behind a gateway, with a canary for each edit.
# It needs the Secrets of gpu.yaml, a ReadWriteMany claim `weights`, an image with the `nixl` extra, and in the operator's
# chart: --set 'allow={rdma,gateway=gateways/public}'
apiVersion: splitserve.dev/v1alpha1
kind: InferenceService
metadata: {name: llama}
spec:
  model:
    uri: hf://meta-llama/Llama-3.1-8B-Instruct
    name: llama
    secretRef: {name: hf-token}
    cache: {claimName: weights}
  runtime:
    options: {context-length: 32768}
  prefill:
    autoscaling: {min: 1, max: 4, queuedTokens: 16384}
    options: {chunked-prefill-size: 16384}
    pod: &worker
      nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]
      resources:
        requests: {cpu: 4, memory: 32Gi}
        limits: {cpu: 4, memory: 32Gi}
  decode:
    autoscaling: {min: 2, max: 8, kvUsage: 0.75}
    pod: *worker
  router:
    replicas: 2
    apiKeySecretRef: {name: llama-key}
    pod:
      resources:
        requests: {cpu: 1, memory: 512Mi}
  rollout:
    steps: [{traffic: 10, hold: 10m}, {traffic: 50, hold: 10m}]
  scheduling: {queue: inference}
  network:
    isolate: true
    gatewayRef: {name: public, namespace: gateways, hostnames: [llama.example.com]}
    rdma: {resource: rdma/ib, required: true}
  monitoring: {podMonitor: true}
