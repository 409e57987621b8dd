receivers:
  otlp:
    protocols:
      grpc: {endpoint: "0.0.0.0:4317"}
      http: {endpoint: "0.0.0.0:4318"}
processors:
  memory_limiter: {check_interval: 1s, limit_mib: 512}
  batch: {}
exporters:
  # With its default suffixes for units and counters, the names are those of the inspector's /metrics.
  # A dead replica's last values stay until they expire.
  prometheus: {endpoint: "0.0.0.0:8889", metric_expiration: 30s}
  otlp/tempo: {endpoint: "tempo:4317", tls: {insecure: true}}
  # Put your log store here.
  debug: {}
service:
  pipelines:
    metrics: {receivers: [otlp], processors: [memory_limiter, batch], exporters: [prometheus]}
    traces: {receivers: [otlp], processors: [memory_limiter, batch], exporters: [otlp/tempo]}
    logs: {receivers: [otlp], processors: [memory_limiter, batch], exporters: [debug]}
