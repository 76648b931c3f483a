# For a Prometheus on the same machine as the job, to try the alerts. See docs/alerts.md.
rule_files:
  - alerts.yml

global:
  scrape_interval: 5s
  evaluation_interval: 5s

scrape_configs:
  - job_name: fr-otel
    static_configs:
      - targets: ["127.0.0.1:9464"]
