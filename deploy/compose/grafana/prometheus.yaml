apiVersion: 1
datasources:
  - name: Prometheus
    uid: prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    jsonData:
      # How often agents push. Grafana derives the window of every rate from it.
      timeInterval: 5s
      exemplarTraceIdDestinations:
        # The trace dashboard opens for viewers too; Explore may not. Provisioning reads $$ as $.
        - name: trace_id
          url: /d/fr-otel-trace?var-trace_id=$${__value.raw}
          urlDisplayLabel: Open the trace
