# A rule file for Prometheus as it stands, and the spec of the chart's PrometheusRule.
groups:
  - name: splitserve-services
    rules:
      - alert: SplitserveNoWorker
        # An idle service has no worker either, but holds no request.
        expr: |-
          max by (namespace, splitserve_dev_service) (splitserve:ready_engines{splitserve_dev_role="router"}) == 0
          and
          sum by (namespace, splitserve_dev_service) (max_over_time(splitserve:held_requests[5m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.splitserve_dev_service }} has requests and no ready worker"
          description: "`splitserve status` tells why its workers are not ready."
      - alert: SplitserveServerErrors
        expr: |-
          sum by (namespace, splitserve_dev_service) (
            rate(sglang:http_responses_total{splitserve_dev_role="router", method="POST", status_code=~"5.."}[5m])
          ) / sum by (namespace, splitserve_dev_service) (
            rate(sglang:http_responses_total{splitserve_dev_role="router", method="POST"}[5m])
          ) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.splitserve_dev_service }} fails {{ $value | humanizePercentage }} of its requests"
          description: The replies name the cause. Look for full queues and for workers that are not ready.
      - alert: SplitserveLongQueues
        expr: |-
          histogram_quantile(
            0.9, sum by (namespace, splitserve_dev_service, engine_type, le) (rate(sglang:queue_time_seconds_bucket[5m]))
          ) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.namespace }}/{{ $labels.splitserve_dev_service }} queue for {{ $value | humanizeDuration }} at its {{ $labels.engine_type }} workers"
          description: That is the 90th percentile. Add replicas, or raise the autoscaler's maximum.
      - alert: SplitservePreemptions
        expr: sum by (namespace, splitserve_dev_service, pod) (rate(sglang:num_retracted_requests_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} keeps running out of KV memory"
          description: Preempted requests are computed again. Add replicas, or lower max-running-requests.
      - alert: SplitserveHandoffsFail
        expr: sum by (namespace, splitserve_dev_service) (rate(sglang:num_transfer_failed_reqs_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Handoffs keep failing in {{ $labels.namespace }}/{{ $labels.splitserve_dev_service }}"
          description: Decode workers compute those prompts themselves, which slows every stream. Their logs give the cause.
      - alert: SplitserveWorkersFail
        expr: sum by (namespace, splitserve_dev_service) (rate(splitserve:resumed_requests_total[10m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "Answers of {{ $labels.namespace }}/{{ $labels.splitserve_dev_service }} keep resuming on other workers"
          description: Workers die, freeze or lose their network, again and again. The routers' logs name them.
      - alert: SplitservePodUnreachable
        expr: up{splitserve_dev_service!=""} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Prometheus cannot scrape {{ $labels.namespace }}/{{ $labels.pod }}"
          description: The pod is down or, with network.isolate, Prometheus lacks a NetworkPolicy for it.
  - name: splitserve-operator
    rules:
      - alert: SplitserveNoLeader
        expr: max by (namespace) (splitserve_operator_leader) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No operator in {{ $labels.namespace }} holds the Lease"
          description: Services go on serving, but nothing is repaired, scaled or rolled out. See the operator's log.
      - alert: SplitserveServiceStalled
        expr: max by (namespace) (splitserve_operator_services{state="Stalled"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The operator in {{ $labels.namespace }} has {{ $value }} stalled services"
          description: "`splitserve status` gives each one's cause."
