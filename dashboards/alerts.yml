# The thresholds suit steps of seconds, and a checkpoint at least every hour. Under DiLoCo a commit is an outer step.
# Time in which an operator had paused the job does not count.
groups:
  - name: titan-elastic
    rules:
      - alert: TitanElasticBelowMinimum
        expr: >-
          max by (run) (titan_elastic_members) < max by (run) (titan_elastic_members_required)
          unless on (run) titan_elastic_paused == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} has {{ $value }} members, fewer than fault_tolerance.min_replica_size"
      - alert: TitanElasticNoCommit
        expr: >-
          min by (run) (titan_elastic_commit_age_seconds) > 900
          unless on (run) max_over_time(titan_elastic_paused[15m]) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} has committed no step for 15 minutes"
      # A job that is wholly down reports nothing. One that a signal stopped looks the same, for an hour.
      - alert: TitanElasticGone
        expr: >-
          min by (run) (last_over_time(titan_elastic_steps_remaining[1h])) > 0
          unless on (run) titan_elastic_steps_remaining
          unless on (run) last_over_time(max by (run) (titan_elastic_stopping)[1h:5s]) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "No replica of {{ $labels.run }} reports, and it had steps left"
      # The second hour is in `for`, so that a job has an hour to save after a pause, or after a wait in a queue.
      - alert: TitanElasticStaleCheckpoint
        expr: min by (run) (titan_elastic_checkpoint_age_seconds) > 3600 unless on (run) titan_elastic_paused == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} has saved no checkpoint for 2 hours"
      - alert: TitanElasticNoSpare
        expr: >-
          max by (run) (titan_elastic_spares) == 0
          and on (run) max by (run) (max_over_time(titan_elastic_spares[6h])) > 0
          unless on (run) titan_elastic_paused == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} had a spare, and has had none that is current for 30 minutes"
      # Counted over the replica, not over its series: by scrape, each host that it ran on has its own.
      - alert: TitanElasticRestartLoop
        expr: changes(max by (run, replica) (titan_elastic_replica_start_time_seconds)[30m:30s]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.replica }} of {{ $labels.run }} restarted {{ $value }} times in 30 minutes"
