# A 70B model on twelve H100s, four to a pod. docs/parallelism.md has the sizing.
# It needs the Secret `hf-token` of gpu.yaml, and a ReadWriteMany claim `weights` of 150 GB.
apiVersion: splitserve.dev/v1alpha1
kind: InferenceService
metadata: {name: llama-70b}
spec:
  model:
    uri: hf://meta-llama/Llama-3.3-70B-Instruct
    secretRef: {name: hf-token}
    cache: {claimName: weights}
  runtime:
    options: {context-length: 32768}
  prefill:
    replicas: 1
    parallelism: {tensor: 4}
    pod: &worker
      resources:
        requests: {cpu: 16, memory: 128Gi}
        limits: {cpu: 16, memory: 128Gi}
  decode:
    replicas: 2
    parallelism: {tensor: 4}
    pod: *worker
  router: {replicas: 2}
