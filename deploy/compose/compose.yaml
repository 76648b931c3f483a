# A whole stack for one machine: `docker compose up -d`, then FR_OTEL=1 on the job. See docs/deploy.md.
# Nothing here has a password, so every port is on loopback. From elsewhere, use `ssh -L 3000:localhost:3000`.
# Verdicts arrive as OTLP logs, which `docker compose logs collector` shows. Jaeger loses its traces at a restart.
name: fr-otel

services:
  # Jobs push to this. A container cannot scrape the host's loopback, where agents listen.
  collector:
    image: otel/opentelemetry-collector-contrib:0.159.0
    restart: unless-stopped
    command: [--config=/etc/collector.yaml]
    environment:
      TRACE_STORE: jaeger:4317
    volumes:
      - ./collector.yaml:/etc/collector.yaml:ro
    ports:
      - ${OTLP_ADDRESS:-127.0.0.1}:4317:4317
      - ${OTLP_ADDRESS:-127.0.0.1}:4318:4318

  prometheus:
    image: prom/prometheus:v3.14.0
    restart: unless-stopped
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.enable-otlp-receiver
      - --web.external-url=http://localhost:9090
      - --enable-feature=exemplar-storage
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - ../prometheus/rules.yml:/etc/prometheus/rules.yml:ro
      - prometheus:/prometheus
    ports:
      - 127.0.0.1:9090:9090

  alertmanager:
    image: prom/alertmanager:v0.34.0
    restart: unless-stopped
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --web.external-url=http://localhost:9093
      - --cluster.listen-address=
    volumes:
      - ../alertmanager/alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro
      # For Slack or PagerDuty:
      # - ./secrets:/etc/alertmanager/secrets:ro
      - alertmanager:/alertmanager
    ports:
      - 127.0.0.1:9093:9093

  # Keep this pin: later releases remove the API that Grafana's Jaeger data source calls.
  jaeger:
    image: jaegertracing/jaeger:2.20.0
    restart: unless-stopped
    ports:
      - 127.0.0.1:16686:16686

  grafana:
    image: grafana/grafana:13.1.3
    restart: unless-stopped
    environment:
      # Anyone on this machine may look. There is no account, so no admin/admin either.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/runs.json
    volumes:
      - ./grafana/prometheus.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana/jaeger.yaml:/etc/grafana/provisioning/datasources/traces.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/fr-otel.yaml:ro
      - ../../dashboards/runs.json:/etc/grafana/dashboards/runs.json:ro
      - ../../dashboards/run.json:/etc/grafana/dashboards/run.json:ro
      - ../../dashboards/runbooks.json:/etc/grafana/dashboards/runbooks.json:ro
      - ../../dashboards/jaeger/trace.json:/etc/grafana/dashboards/trace.json:ro
    ports:
      - 127.0.0.1:3000:3000

volumes:
  prometheus:
  alertmanager:
