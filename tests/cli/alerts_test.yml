rule_files: [../../examples/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: jobctl_jobs{check="shop",wire_name="send-email",version="1",state="quarantined"}
        values: 3x60
      - series: jobctl_jobs{check="shop",wire_name="resize",version="1",state="ready"}
        values: 9x60
      - series: jobctl_check_success{check="shop"}
        values: 1x10 0x50
      - series: jobctl_check_timestamp_seconds{check="shop"}
        values: 0x60
    promql_expr_test:
      - expr: count by (alertname, wire_name) (ALERTS{alertstate="firing"})
        eval_time: 8m
        exp_samples:
          - { labels: '{alertname="JobsQuarantined",wire_name="send-email"}', value: 1 }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples:
          - { labels: '{alertname="JobsQuarantined"}', value: 1 }
          - { labels: '{alertname="JobCheckFailing"}', value: 1 }
          - { labels: '{alertname="JobCheckNotRunning"}', value: 1 }
  - interval: 1m
    input_series:
      - series: jobctl_dropped_jobs{check="shop"}
        values: 1x5
      - series: jobctl_unserved_jobs{check="shop"}
        values: 1x5
      - series: jobctl_overdue_jobs{check="shop"}
        values: 1x5
      - series: jobctl_will_repeat_jobs{check="shop"}
        values: 1x5
      - series: jobctl_recently_crashed_jobs{check="shop"}
        values: 1x5
      - series: jobctl_stranded_jobs{check="shop"}
        values: 1x5
      - series: jobctl_stuck_jobs{check="shop"}
        values: 1x5
      - series: jobctl_oldest_running_age_seconds{check="shop",wire_name="old"}
        values: 86401x5
      - series: jobctl_oldest_running_age_seconds{check="shop",wire_name="new"}
        values: 3600x5
      - series: jobctl_evictable{check="shop"}
        values: 1x5
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 2m
        exp_samples:
          - { labels: "{}", value: 9 }
