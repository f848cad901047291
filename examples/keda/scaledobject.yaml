# KEDA keeps a decode worker for each 48 requests.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: chat-decode}
spec:
  scaleTargetRef: {apiVersion: splitserve.dev/v1alpha1, kind: PodSet, name: chat-decode}
  minReplicaCount: 1
  maxReplicaCount: 8
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: >-
          sum({__name__=~"sglang:num_running_reqs|sglang:num_queue_reqs",
          namespace="default", splitserve_dev_service="chat", splitserve_dev_role="decode"})
        threshold: "48"
