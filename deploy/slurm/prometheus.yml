# For a Prometheus that can read the folder which jobs name in FR_OTEL_DISCOVERY_DIR.
rule_files:
  - ../prometheus/alerts.yml
  # More alerts, which are optional; see docs/alerts.md.
  - ../prometheus/rules.yml

global:
  evaluation_interval: 15s
  # external_labels: {grafana_url: "https://grafana.example.com"}

# alerting:
#   alertmanagers: [{static_configs: [{targets: ["localhost:9093"]}]}]

scrape_configs:
  - job_name: fr-otel
    scrape_interval: 15s
    # A job's `owner` is on its series and in its target's entry. Without this there would be a second label.
    honor_labels: true
    file_sd_configs:
      - files: [/shared/fr-otel/targets/*.json]
        # NFS and Lustre do not tell Prometheus of other machines' changes, and it looks only every 5 min.
        refresh_interval: 10s
