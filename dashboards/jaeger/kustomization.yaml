# The trace dashboard as a ConfigMap. Grafana's sidecar loads ConfigMaps with this label.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
generatorOptions:
  disableNameSuffixHash: true
  labels:
    grafana_dashboard: "1"
configMapGenerator:
  - name: fr-otel-trace
    files: [fr-otel-trace.json=trace.json]
