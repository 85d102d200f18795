groups:
  - name: hostler
    rules:
      - alert: HostlerDown
        expr: up{job="hostler"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "Hostler at {{ $labels.instance }} doesn't answer."}

      # A worker that was unloaded has no sample. One that loads has 0, for start_timeout at most.
      - alert: HostlerWorkerDown
        expr: hostler_worker_up == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.worker }} takes no requests. See `hostler logs`."}

      - alert: HostlerRestartLoop
        expr: increase(hostler_worker_failures_total[10m]) > 3
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model }} keeps crashing. See `hostler logs`."}

      - alert: HostlerQueueGrowing
        expr: hostler_requests_queued > 4 and deriv(hostler_requests_queued[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Requests for {{ $labels.model }} pile up. Raise `parallel` or `replicas`."}

      - alert: HostlerTimeToFirstTokenHigh
        expr: histogram_quantile(0.95, sum by (instance, model, le) (rate(hostler_time_to_first_token_seconds_bucket[10m]))) > 30
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One request in twenty for {{ $labels.model }} waits over 30 s."}

      - alert: HostlerModelThrash
        expr: sum by (instance) (increase(hostler_evictions_total[10m])) > 6
        labels: {severity: warning}
        annotations: {summary: "Models keep pushing each other out. Raise `memory` or `swap_after`, or lower a `context`."}
