receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 0.0.0.0:4317
      http:
        endpoint: 0.0.0.0:4318

# No batch processor: agents batch by size, and merged batches could pass gRPC's limit of 4 MiB.
processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 1024

exporters:
  otlp_grpc/traces:
    endpoint: ${env:TRACE_STORE}
    tls:
      insecure: true
  otlp_http/metrics:
    endpoint: http://prometheus:9090/api/v1/otlp
  # Verdicts are the only logs. Read them with `docker compose logs collector`.
  debug/verdicts:
    verbosity: normal

service:
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_grpc/traces]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/metrics]
    logs:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [debug/verdicts]
