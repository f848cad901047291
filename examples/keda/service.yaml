# Both counts belong to the autoscalers beside this file, which read the workers' metrics from Prometheus.
apiVersion: splitserve.dev/v1alpha1
kind: InferenceService
metadata: {name: chat}
spec:
  model: {uri: "hf://HuggingFaceTB/SmolLM2-135M-Instruct"}
  prefill: {autoscaling: {external: true}}
  decode: {autoscaling: {external: true}}
  monitoring: {podMonitor: true}
