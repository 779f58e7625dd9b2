# Prometheus alert rules. TollgateDown expects the scrape job to be named "tollgate".
groups:
  - name: tollgate
    rules:
      - alert: TollgateDown
        expr: up{job="tollgate"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Prometheus cannot scrape tollgate on {{ $labels.instance }}."

      - alert: TollgateStoreDown
        expr: tollgate_store_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot use its store. With Redis, redis.on_failure now determines which requests are allowed."

      - alert: TollgateStoreSlow
        expr: histogram_quantile(0.99, sum by (job, instance, le) (rate(tollgate_store_duration_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The p99 store latency on {{ $labels.instance }} is over 100 ms. The default redis.timeout is 250 ms."

      - alert: TollgateReloadFailed
        expr: tollgate_config_reload_success == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The config reload failed on {{ $labels.instance }}. The previous config is active, and a restart would fail. Run tollgate check."

      - alert: TollgateRequestsFailing
        expr: |
          sum by (job, route) (rate(tollgate_requests_total{outcome=~"upstream_error|unavailable"}[5m]))
            / sum by (job, route) (rate(tollgate_requests_total[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Over 5% of the requests to {{ $labels.route }} fail because of the upstream, the store or a resource limit."

      - alert: TollgateUpstreamPaused
        expr: sum by (job, upstream) (increase(tollgate_upstream_pauses_total[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.upstream }} responded with 429. Its configured limits are too high, or other traffic uses its quota."

      - alert: TollgateUpstreamBudgetLow
        expr: |
          min by (job, upstream, limit) (
            tollgate_upstream_budget_remaining{limit=~"day|month"} / tollgate_upstream_budget_quota
          ) < 0.1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.upstream }} has under 10% of the quota of its {{ $labels.limit }} limit remaining."

      - alert: TollgateCapReached
        expr: increase(tollgate_cap_hits_total{cap=~"addresses|bans|held_bodies|max_jobs|open_files|table_size|waiters"}[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} reached the resource limit {{ $labels.cap }}."

      - alert: TollgateQueueBehind
        expr: max by (job, queue) (tollgate_queue_oldest_job_age_seconds) > 1800
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A job has waited over 30 minutes in the queue {{ $labels.queue }}."

      - alert: TollgateJobsUndelivered
        expr: max by (job, queue, state) (tollgate_queue_depth{state=~"failed|unknown"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The queue {{ $labels.queue }} has {{ $labels.state }} jobs. See tollgate jobs list."

      - alert: TollgateAlertsUndelivered
        expr: increase(tollgate_alerts_total{result=~"failed|dropped"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} could not deliver an alert message."

      - alert: TollgateLogLinesDropped
        expr: increase(tollgate_log_lines_dropped_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is dropping log lines because its log consumer is too slow."
