{{- if .Values.podMonitor.enabled }}
{{- if not (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor") }}
{{- fail "podMonitor.enabled needs the Prometheus Operator's PodMonitor, which this cluster lacks" }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: splitserve-operator
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.podMonitor.labels }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: splitserve-operator}
  podMetricsEndpoints:
    - port: metrics
{{- end }}
