groups:
  - name: muster
    rules:
      - alert: MusterHasNoLeader
        expr: |
          absent(muster_leader{SELECTOR} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of Muster leads, so none of its pods is scheduled.
      - alert: MusterConfigIsRefused
        expr: |
          muster_config_refused{SELECTOR} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Muster has refused its config file, and uses the last good config.
      - alert: MusterWatchIsSilent
        expr: |
          muster_watch_silence_seconds{SELECTOR} > 180
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Muster has had no news of {{ $labels.resource }} for {{ $value | humanizeDuration }}.
      - alert: MusterWatchLags
        expr: |
          histogram_quantile(0.9, rate(muster_watch_lag_seconds_bucket{SELECTOR}[10m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Muster sees changes to pods {{ $value | humanizeDuration }} late.
      - alert: MusterEventLoopLags
        expr: |
          histogram_quantile(0.9, rate(muster_event_loop_lag_seconds_bucket{SELECTOR}[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Muster's event loop runs {{ $value | humanizeDuration }} late.
      - alert: MusterBindsFail
        expr: |
          sum without (result) (rate(muster_binds_total{SELECTOR,result="failed"}[10m]))
            / sum without (result) (rate(muster_binds_total{SELECTOR}[10m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of Muster's binds fail."
      - alert: MusterCyclesFail
        expr: |
          rate(muster_cycles_total{SELECTOR,outcome="error"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Muster's cycles keep ending in errors.
      - alert: MusterMissesWakeups
        expr: |
          increase(muster_unhinted_wakeups_total{SELECTOR}[1h]) > 0
        for: 5m
        labels: {severity: info}
        annotations:
          summary: Gangs that could start were found only by the periodic retry.
      - alert: MusterQueueWaitsBelowGuarantee
        expr: |
          muster_queue_running{SELECTOR,resource="nvidia.com/gpu"} < muster_queue_guarantee{SELECTOR} / 2
            and ignoring (resource) muster_queue_longest_wait_seconds{SELECTOR} > 1800
        for: 30m
        labels: {severity: info}
        annotations:
          summary: The queue {{ $labels.queue }} has gangs waiting, and less than half of its guaranteed GPUs.
      - alert: MusterGpusAreFragmented
        expr: |
          sum without (within) (muster_gpus_fragmented{SELECTOR})
            / sum without (state) (muster_gpus{SELECTOR}) > 0.2
            and ignoring (reason) muster_waiting_gangs{SELECTOR,reason="Unschedulable"} > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: Gangs find no room while {{ $value | humanizePercentage }} of the GPUs are free in scattered pieces.
