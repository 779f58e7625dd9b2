# For `promtool test rules`: each rule fires on its condition, and none on a busy but healthy instance.
rule_files: [../../../examples/monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: 'up{job="tollgate", instance="a"}'
        values: 0x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples: [{ labels: '{alertname="TollgateDown"}', value: 1 }]

  - interval: 1m
    input_series:
      - series: 'tollgate_store_up{job="tollgate", instance="a"}'
        values: 0x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples: [{ labels: '{alertname="TollgateStoreDown"}', value: 1 }]

  - interval: 1m
    input_series:
      - series: 'tollgate_store_duration_seconds_bucket{job="tollgate", instance="a", le="0.1"}'
        values: 0x60
      - series: 'tollgate_store_duration_seconds_bucket{job="tollgate", instance="a", le="0.25"}'
        values: 0+9x60
      - series: 'tollgate_store_duration_seconds_bucket{job="tollgate", instance="a", le="+Inf"}'
        values: 0+9x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples: [{ labels: '{alertname="TollgateStoreSlow"}', value: 1 }]

  - interval: 1m
    input_series:
      - series: 'tollgate_config_reload_success{job="tollgate", instance="a"}'
        values: 0x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples: [{ labels: '{alertname="TollgateReloadFailed"}', value: 1 }]

  - interval: 1m
    input_series:
      - series: 'tollgate_requests_total{job="tollgate", instance="a", route="/", outcome="allowed"}'
        values: 0+90x60
      - series: 'tollgate_requests_total{job="tollgate", instance="a", route="/", outcome="upstream_error"}'
        values: 0+10x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples: [{ labels: '{alertname="TollgateRequestsFailing"}', value: 1 }]

  - interval: 1m
    input_series:
      - series: 'tollgate_upstream_pauses_total{job="tollgate", instance="a", upstream="api"}'
        values: 0x40 1x20
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples: [{ labels: '{alertname="TollgateUpstreamPaused"}', value: 1 }]

  - interval: 1m
    input_series:
      - series: 'tollgate_upstream_budget_remaining{job="tollgate", instance="a", upstream="api", limit="month"}'
        values: 50x60
      - series: 'tollgate_upstream_budget_quota{job="tollgate", instance="a", upstream="api", limit="month"}'
        values: 1000x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples: [{ labels: '{alertname="TollgateUpstreamBudgetLow"}', value: 1 }]

  - interval: 1m
    input_series:
      - series: 'tollgate_cap_hits_total{job="tollgate", instance="a", cap="waiters"}'
        values: 0x40 1x20
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples: [{ labels: '{alertname="TollgateCapReached"}', value: 1 }]

  - interval: 1m
    input_series:
      - series: 'tollgate_queue_oldest_job_age_seconds{job="tollgate", instance="a", queue="orders"}'
        values: 0+60x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples: [{ labels: '{alertname="TollgateQueueBehind"}', value: 1 }]

  - interval: 1m
    input_series:
      - series: 'tollgate_queue_depth{job="tollgate", instance="a", queue="orders", state="failed"}'
        values: 1x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples: [{ labels: '{alertname="TollgateJobsUndelivered"}', value: 1 }]

  - interval: 1m
    input_series:
      - series: 'tollgate_alerts_total{job="tollgate", instance="a", result="failed"}'
        values: 0x40 1x20
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples: [{ labels: '{alertname="TollgateAlertsUndelivered"}', value: 1 }]

  - interval: 1m
    input_series:
      - series: 'tollgate_log_lines_dropped_total{job="tollgate", instance="a"}'
        values: 0x40 5x20
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples: [{ labels: '{alertname="TollgateLogLinesDropped"}', value: 1 }]

  - interval: 1m
    input_series:
      - series: 'up{job="tollgate", instance="a"}'
        values: 1x60
      - series: 'tollgate_store_up{job="tollgate", instance="a"}'
        values: 1x60
      - series: 'tollgate_config_reload_success{job="tollgate", instance="a"}'
        values: 1x60
      - series: 'tollgate_requests_total{job="tollgate", instance="a", route="/", outcome="allowed"}'
        values: 0+90x60
      - series: 'tollgate_requests_total{job="tollgate", instance="a", route="/", outcome="limited"}'
        values: 0+900x60
      - series: 'tollgate_upstream_budget_remaining{job="tollgate", instance="a", upstream="api", limit="second"}'
        values: 0x60
      - series: 'tollgate_upstream_budget_quota{job="tollgate", instance="a", upstream="api", limit="second"}'
        values: 5x60
      - series: 'tollgate_cap_hits_total{job="tollgate", instance="a", cap="idle_time"}'
        values: 0+9x60
      - series: 'tollgate_queue_depth{job="tollgate", instance="a", queue="orders", state="queued"}'
        values: 500x60
      - series: 'tollgate_alerts_total{job="tollgate", instance="a", result="sent"}'
        values: 0+1x60
    promql_expr_test:
      - expr: ALERTS
        eval_time: 45m
        exp_samples: []
