# Tempo in place of Jaeger: docker compose -f compose.yaml -f compose.tempo.yaml up -d
services:
  jaeger:
    # A profile that nobody asks for keeps it from starting.
    profiles: [jaeger]

  tempo:
    image: grafana/tempo:3.0.3
    restart: unless-stopped
    command: [-config.file=/etc/tempo.yaml]
    volumes:
      - ./tempo.yaml:/etc/tempo.yaml:ro
      - tempo:/var/tempo

  collector:
    environment:
      TRACE_STORE: tempo:4317

  grafana:
    # Each of these replaces the mount with the same target.
    volumes:
      - ./grafana/tempo.yaml:/etc/grafana/provisioning/datasources/traces.yaml:ro
      - ../../dashboards/tempo/trace.json:/etc/grafana/dashboards/trace.json:ro

volumes:
  tempo:
