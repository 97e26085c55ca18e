groups:
  - name: ckpt-service
    rules:
      - alert: NoRecentCheckpoint
        # Set it to about three times the interval between saves. A job that resumes gets 15 minutes for its first.
        expr: min by (run) (ray_ckpt_service_latest_age_seconds) > 3600
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }} has committed no checkpoint for {{ $value | humanizeDuration }}"
      - alert: SavesFailing
        # One failure is expected whenever a worker dies.
        expr: sum by (run) (increase(ray_ckpt_service_failed_saves[1h])) > 1.5
        labels:
          severity: critical
        annotations:
          summary: "Saves of {{ $labels.run }} are failing. `ckpt-service status` shows the last error"
