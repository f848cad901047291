# Without KEDA: an HPA keeps 4 waiting requests for each prefill worker. It needs an adapter, such as prometheus-adapter,
# that serves this metric of the pods.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: chat-prefill}
spec:
  scaleTargetRef: {apiVersion: splitserve.dev/v1alpha1, kind: PodSet, name: chat-prefill}
  minReplicas: 1
  maxReplicas: 4
  metrics:
    - type: Pods
      pods:
        metric: {name: "sglang:num_queue_reqs"}
        target: {type: AverageValue, averageValue: "4"}
