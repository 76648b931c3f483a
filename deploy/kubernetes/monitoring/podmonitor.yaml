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
    # Pods that have a port named fr-otel.
    - port: fr-otel
      path: /metrics
      interval: 15s
      relabelings:
        - {action: drop, sourceLabels: [__meta_kubernetes_pod_label_fr_otel_port], regex: ".+"}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_fr_otel_owner], targetLabel: owner}
      # An owner that the job gives itself outranks the pod's label.
      metricRelabelings:
        - {action: replace, sourceLabels: [exported_owner], regex: "(.+)", targetLabel: owner}
        - {action: labeldrop, regex: exported_owner}
    # Pods that give the port's number in the label fr-otel/port. They need declare no port, which a TrainJob
    # cannot do, and which under hostNetwork would keep a second such pod off the node.
    - path: /metrics
      interval: 15s
      relabelings:
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_label_fr_otel_port], regex: "[0-9]+"}
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_ip, __meta_kubernetes_pod_label_fr_otel_port]
          regex: "([0-9.]+);(.+)"
          replacement: "$1:$2"
          targetLabel: __address__
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_ip, __meta_kubernetes_pod_label_fr_otel_port]
          regex: "(.*:.*);(.+)"
          replacement: "[$1]:$2"
          targetLabel: __address__
        # Without this, each of the pod's containers would be a target of its own.
        - {action: labeldrop, regex: container}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_fr_otel_owner], targetLabel: owner}
      metricRelabelings:
        - {action: replace, sourceLabels: [exported_owner], regex: "(.+)", targetLabel: owner}
        - {action: labeldrop, regex: exported_owner}
