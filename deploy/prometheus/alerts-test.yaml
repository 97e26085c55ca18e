rule_files:
  - alerts.yaml
tests:
  - interval: 1m
    input_series:
      - { series: 'ray_ckpt_service_latest_age_seconds{run="stuck"}', values: 0+60x120 }
      - { series: 'ray_ckpt_service_latest_age_seconds{run="resumed"}', values: 0x109 90000+60x10 }
      - { series: 'ray_ckpt_service_failed_saves{run="failing"}', values: 0x90 1x9 2x19 }
      - { series: 'ray_ckpt_service_failed_saves{run="once"}', values: 0x90 1x29 }
      - { series: 'ray_ckpt_service_failed_saves{run="new coordinator"}', values: 5x90 0x29 }
    alert_rule_test:
      - { eval_time: 70m, alertname: NoRecentCheckpoint }
      - eval_time: 2h
        alertname: NoRecentCheckpoint
        exp_alerts:
          - exp_labels: { run: stuck, severity: warning }
            exp_annotations: { summary: stuck has committed no checkpoint for 2h 0m 0s }
      - eval_time: 2h
        alertname: SavesFailing
        exp_alerts:
          - exp_labels: { run: failing, severity: critical }
            exp_annotations: { summary: Saves of failing are failing. `ckpt-service status` shows the last error }
