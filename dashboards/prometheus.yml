global: {scrape_interval: 10s, evaluation_interval: 30s}
rule_files: [alerts.yml]
scrape_configs:
  # With no Collector, list the replicas' inspectors here.
  - job_name: titan-elastic
    honor_labels: true
    static_configs:
      - targets: ["collector:8889"]
