# The thresholds suit steps of seconds, and a checkpoint at least every hour. Under DiLoCo a commit is an outer step.
groups:
  - name: titan-elastic
    rules:
      - alert: TitanElasticBelowMinimum
        expr: max by (run) (titan_elastic_members) < max by (run) (titan_elastic_members_required)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} has {{ $value }} members, fewer than fault_tolerance.min_replica_size"
      - alert: TitanElasticNoCommit
        expr: min by (run) (titan_elastic_commit_age_seconds) > 900
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} has committed no step for 15 minutes"
      # A job that is wholly down reports nothing. One that was stopped on purpose looks the same, for an hour.
      - alert: TitanElasticGone
        expr: >-
          min by (run) (last_over_time(titan_elastic_steps_remaining[1h])) > 0
          unless on (run) titan_elastic_steps_remaining
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "No replica of {{ $labels.run }} reports, and it had steps left"
      - alert: TitanElasticStaleCheckpoint
        expr: min by (run) (titan_elastic_checkpoint_age_seconds) > 7200
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} has saved no checkpoint for 2 hours"
      # Counted over the replica, not over its series: by scrape, each host that it ran on has its own.
      - alert: TitanElasticRestartLoop
        expr: changes(max by (run, replica) (titan_elastic_replica_start_time_seconds)[30m:30s]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.replica }} of {{ $labels.run }} restarted {{ $value }} times in 30 minutes"
