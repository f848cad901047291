# The names are fixed, so that Helm refuses a second release for the same namespaces: each would hold its own Lease.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: splitserve-operator
  namespace: {{ .Release.Namespace }}
{{- range $namespace := .Values.namespaces | default (list "") }}
{{- $kind := ternary "Role" "ClusterRole" (ne $namespace "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: splitserve-operator
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
rules:
  - apiGroups: [splitserve.dev]
    resources: [inferenceservices]
    verbs: [get, list, watch]
  - apiGroups: [splitserve.dev]
    resources: [podsets]
    verbs: [get, list, watch, create, patch, delete]
  # The operator sets no finalizer. That right is what lets an ownerReference block its owner's deletion.
  - apiGroups: [splitserve.dev]
    resources: [inferenceservices/status, inferenceservices/finalizers, podsets/status, podsets/finalizers]
    verbs: [update]
  - apiGroups: [splitserve.dev]
    resources: [podsets/scale]
    verbs: [update]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [apps]
    resources: [controllerrevisions]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [events]
    verbs: [list, create]
  - apiGroups: [""]
    resources: [configmaps, serviceaccounts, services]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [gateway.networking.k8s.io]
    resources: [httproutes]
    verbs: [get, list, create, patch, delete]
  - apiGroups: [monitoring.coreos.com]
    resources: [podmonitors]
    verbs: [get, list, create, patch, delete]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    verbs: [get, list, watch, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: splitserve-operator
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: splitserve-operator}
subjects:
  - {kind: ServiceAccount, name: splitserve-operator, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: splitserve-operator-lease
  namespace: {{ .Release.Namespace }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: splitserve-operator-lease
  namespace: {{ .Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: splitserve-operator-lease}
subjects:
  - {kind: ServiceAccount, name: splitserve-operator, namespace: {{ .Release.Namespace | quote }}}
