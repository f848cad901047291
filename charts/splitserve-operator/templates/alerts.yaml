{{- if .Values.alerts.enabled }}
{{- if not (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PrometheusRule") }}
{{- fail "alerts.enabled needs the Prometheus Operator's PrometheusRule, which this cluster lacks" }}
{{- end }}
{{- $groups := list }}
{{- $unknown := .Values.alerts.omit }}
{{- range $group := (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
  {{- $rules := list }}
  {{- range $group.rules }}
    {{- $unknown = without $unknown .alert }}
    {{- if not (has .alert $.Values.alerts.omit) }}{{ $rules = append $rules . }}{{ end }}
  {{- end }}
  {{- if $rules }}{{ $groups = append $groups (dict "name" $group.name "rules" $rules) }}{{ end }}
{{- end }}
{{- if $unknown }}{{ fail (printf "alerts.omit: there is no alert %s" (first $unknown)) }}{{ end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: splitserve
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.alerts.labels }}
spec:
  groups: {{ toYaml $groups | nindent 4 }}
{{- end }}
