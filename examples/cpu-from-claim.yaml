# No GPU and no route to the hub: one worker serves alone, from a folder on the claim `weights`.
# It has no `replicas`, so its count belongs to `kubectl scale podset/offline-decode` or an autoscaler.
apiVersion: splitserve.dev/v1alpha1
kind: InferenceService
metadata: {name: offline}
spec:
  model: {uri: "pvc://weights/SmolLM2-135M-Instruct"}
  runtime:
    accelerator: cpu
    options: {dtype: float32}
  decode:
    pod:
      resources:
        limits: {cpu: 2, memory: 4Gi}
