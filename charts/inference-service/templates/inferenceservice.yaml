{{- $_ := required "set `model.uri`, for example to hf://HuggingFaceTB/SmolLM2-135M-Instruct" .Values.model.uri -}}
apiVersion: splitserve.dev/v1alpha1
kind: InferenceService
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  {{- pick .Values "model" "runtime" "prefill" "decode" "router" "rollout" "idle" "scheduling" "network" "monitoring" "paused" | toYaml | nindent 2 }}
