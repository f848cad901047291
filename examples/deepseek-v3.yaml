# DeepSeek-V3 on four nodes of eight H100s: each worker is a group of two pods. docs/parallelism.md has the sizing.
# It needs a ReadWriteMany claim `weights` of 750 GB, an image with the `nixl` extra, a label that names each node's
# rack, and in the operator's chart: --set 'allow={rdma}'
apiVersion: splitserve.dev/v1alpha1
kind: InferenceService
metadata: {name: deepseek}
spec:
  model:
    uri: hf://deepseek-ai/DeepSeek-V3
    cache: {claimName: weights}
  runtime:
    options: {context-length: 32768, dist-timeout: 3600}
  prefill:
    replicas: 1
    parallelism: {tensor: 8, pipeline: 2}
    gpusPerPod: 8
    pod: &node
      resources:
        requests: {cpu: 32, memory: 256Gi}
        limits: {cpu: 32, memory: 256Gi}
  decode:
    replicas: 1
    parallelism: {tensor: 16, data: 8, attention: data, experts: whole}
    gpusPerPod: 8
    pod: *node
  router: {replicas: 2}
  rollout: {progressDeadline: 2h}
  scheduling: {groupTopologyKey: example.com/rack}
  network:
    rdma: {resource: rdma/ib, required: true}
