# The chart's files are symbolic links, which Helm mentions each time. `helm package` makes one that stands alone.

# Put on every object. kube-prometheus-stack takes only those that carry the name of its own Helm release.
labels:
  release: kube-prometheus-stack

# Where the links in alerts lead. Prometheus's external label `grafana_url` outranks it.
grafanaUrl: http://localhost:3000

podMonitor:
  enabled: true
  # Up to 60s.
  interval: 15s
  # The pod label whose value becomes the `owner` label of metrics and alerts.
  ownerLabel: fr-otel/owner

alerts:
  enabled: true
# The alerts of rules.yml: the default ones split by verdict, and plain thresholds such as TrainingCollectiveStuck.
joiningRules:
  enabled: false

alertmanagerConfig:
  enabled: true
  # The Operator applies an AlertmanagerConfig to the alerts of its own namespace only, so list those in which
  # jobs run. Each needs the Secrets below. With none listed, it goes into the release's namespace. To have
  # that one cover all namespaces, set your Alertmanager's `alertmanagerConfigMatcherStrategy.type` to `None`.
  namespaces: []
  # The Secret with a Slack webhook's URL. Slack gets every alert.
  slack: {secretName: "", key: url}
  # The Secret with a PagerDuty routing key (Events API v2). PagerDuty gets the critical ones.
  pagerduty: {secretName: "", key: key}

dashboards:
  enabled: true
  # jaeger or tempo.
  traceStore: jaeger
  # What Grafana's sidecar looks for.
  labels:
    grafana_dashboard: "1"
