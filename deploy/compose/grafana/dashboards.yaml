apiVersion: 1
providers:
  - name: fr-otel
    folder: fr-otel
    type: file
    options:
      path: /etc/grafana/dashboards
