# docker compose -f dashboards/compose.yml up, then train with OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4318.
# Every port is on loopback. For replicas on other hosts, publish the collector's on a private network.
services:
  collector:
    image: otel/opentelemetry-collector-contrib:0.120.0
    command: [--config=/etc/collector.yml]
    volumes: ["./collector.yml:/etc/collector.yml:ro"]
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
  prometheus:
    image: prom/prometheus:v2.53.4
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
    ports: ["127.0.0.1:9090:9090"]
  tempo:
    image: grafana/tempo:2.7.1
    command: [-config.file=/etc/tempo.yml]
    volumes: ["./tempo.yml:/etc/tempo.yml:ro"]
  grafana:
    image: grafana/grafana:11.5.2
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    volumes:
      - ./grafana-datasources.yml:/etc/grafana/provisioning/datasources/titan-elastic.yml:ro
      - ./grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/titan-elastic.yml:ro
      - ./titan-elastic.json:/etc/grafana/dashboards/titan-elastic.json:ro
    ports: ["127.0.0.1:3000:3000"]
