# A gated model on four GPUs, behind an API key. Create the two Secrets first:
#   kubectl create secret generic hf-token --from-literal=HF_TOKEN=...
#   kubectl create secret generic llama-key --from-literal=api-key="$(openssl rand -hex 32)"
apiVersion: splitserve.dev/v1alpha1
kind: InferenceService
metadata: {name: llama}
spec:
  model:
    uri: hf://meta-llama/Llama-3.1-8B-Instruct
    name: llama
    secretRef: {name: hf-token}
  runtime:
    accelerator: gpu
    options: {context-length: 32768}
  prefill:
    replicas: 1
    options: {chunked-prefill-size: 16384}
    pod: &worker
      resources:
        requests: {cpu: 4, memory: 32Gi}
        limits: {cpu: 4, memory: 32Gi}
  decode:
    replicas: 3
    pod: *worker
  router:
    replicas: 2
    apiKeySecretRef: {name: llama-key}
