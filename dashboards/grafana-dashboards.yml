apiVersion: 1
providers:
  - {name: titan-elastic, type: file, options: {path: /etc/grafana/dashboards}}
