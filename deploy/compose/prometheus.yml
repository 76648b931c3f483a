# Nothing is scraped: metrics arrive over OTLP, through the Collector.
global:
  evaluation_interval: 5s

storage:
  tsdb:
    # The Collector retries and sends in parallel, so samples can arrive out of order.
    out_of_order_time_window: 30m

rule_files:
  - alerts.yml
  # More alerts, such as TrainingCollectiveStuck:
  # - rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: [alertmanager:9093]
