apiVersion: apps/v1
kind: Deployment
metadata:
  name: splitserve-operator
  namespace: {{ .Release.Namespace }}
  labels: {app.kubernetes.io/name: splitserve-operator}
spec:
  replicas: {{ int .Values.replicas }}
  selector:
    matchLabels: {app.kubernetes.io/name: splitserve-operator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: splitserve-operator}
    spec:
      serviceAccountName: splitserve-operator
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: splitserve-operator}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ required "set `image` to your build of containers/operator.Containerfile" .Values.image | quote }}
          args:
            - operator
            - --runtime-image
            - {{ required "set `runtime.image` to your build of containers/runtime.Containerfile" .Values.runtime.image | quote }}
            - --accelerator={{ .Values.runtime.accelerator }}
            - --lease-namespace={{ .Release.Namespace }}
            - --resync-seconds={{ int .Values.resyncSeconds }}
            - --health-url=http://0.0.0.0:8080/health
            - --metrics-port=8081
            {{- range .Values.namespaces }}
            - --namespace={{ . }}
            {{- end }}
            {{- range .Values.allow }}
            - {{ printf "--allow=%s" . | replace "$" "$$" | quote }}
            {{- end }}
            {{- range .Values.allowedHostPaths }}
            - {{ printf "--allow-host-path=%s" . | replace "$" "$$" | quote }}
            {{- end }}
          ports:
            - {name: health, containerPort: 8080}
            - {name: metrics, containerPort: 8081}
          startupProbe:
            httpGet: {path: /health, port: health}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /health, port: health}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
