apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: fr-otel
spec:
  namespaceSelector:
    any: true
  selector:
    matchLabels:
      fr-otel/scrape: "true"
  podMetricsEndpoints:
    - port: fr-otel
      path: /metrics
      interval: 15s
