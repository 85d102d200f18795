# promtool test rules alerts_test.yml. Each alert is quiet first, and then fires.
rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="hostler", instance="box"}', values: 1x2 0x9}
    alert_rule_test:
      - {eval_time: 4m, alertname: HostlerDown, exp_alerts: []}
      - eval_time: 6m
        alertname: HostlerDown
        exp_alerts:
          - exp_labels: {severity: critical, job: hostler, instance: box}
            exp_annotations: {summary: "Hostler at box doesn't answer."}

  - interval: 1m
    input_series:
      - {series: 'hostler_worker_up{worker="a"}', values: 0x10}
      - {series: 'hostler_worker_up{worker="loads"}', values: 0x2 1x9}
    alert_rule_test:
      - {eval_time: 2m, alertname: HostlerWorkerDown, exp_alerts: []}
      - eval_time: 6m
        alertname: HostlerWorkerDown
        exp_alerts:
          - exp_labels: {severity: warning, worker: a}
            exp_annotations: {summary: "a takes no requests. See `hostler logs`."}

  - interval: 1m
    input_series:
      - {series: 'hostler_worker_failures_total{model="a"}', values: 0x10 1+1x10}
      - {series: 'hostler_worker_failures_total{model="once"}', values: 0x10 1x10}
    alert_rule_test:
      - {eval_time: 12m, alertname: HostlerRestartLoop, exp_alerts: []}
      - eval_time: 18m
        alertname: HostlerRestartLoop
        exp_alerts:
          - exp_labels: {severity: warning, model: a}
            exp_annotations: {summary: "a keeps crashing. See `hostler logs`."}

  - interval: 1m
    input_series:
      - {series: 'hostler_requests_queued{model="a"}', values: 0+2x15}
      - {series: 'hostler_requests_queued{model="steady"}', values: 9x15}
    alert_rule_test:
      - {eval_time: 4m, alertname: HostlerQueueGrowing, exp_alerts: []}
      - eval_time: 12m
        alertname: HostlerQueueGrowing
        exp_alerts:
          - exp_labels: {severity: warning, model: a}
            exp_annotations: {summary: "Requests for a pile up. Raise `parallel` or `replicas`."}

  - interval: 1m
    input_series:
      - {series: 'hostler_time_to_first_token_seconds_bucket{model="a", le="20"}', values: 0x20}
      - {series: 'hostler_time_to_first_token_seconds_bucket{model="a", le="80"}', values: 0+5x20}
      - {series: 'hostler_time_to_first_token_seconds_bucket{model="a", le="+Inf"}', values: 0+5x20}
      - {series: 'hostler_time_to_first_token_seconds_bucket{model="quick", le="20"}', values: 0+5x20}
      - {series: 'hostler_time_to_first_token_seconds_bucket{model="quick", le="+Inf"}', values: 0+5x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: HostlerTimeToFirstTokenHigh, exp_alerts: []}
      - eval_time: 15m
        alertname: HostlerTimeToFirstTokenHigh
        exp_alerts:
          - exp_labels: {severity: warning, model: a}
            exp_annotations: {summary: "One request in twenty for a waits over 30 s."}

  - interval: 1m
    input_series:
      - {series: 'hostler_evictions_total{model="a"}', values: 0x10 1+1x10}
      - {series: 'hostler_evictions_total{model="b"}', values: 0x10 1+1x10}
    alert_rule_test:
      - {eval_time: 12m, alertname: HostlerModelThrash, exp_alerts: []}
      - eval_time: 18m
        alertname: HostlerModelThrash
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Models keep pushing each other out. Raise `memory` or `swap_after`, or lower a `context`."}
