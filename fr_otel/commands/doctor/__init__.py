"""`fr-otel doctor`: why a job would show nothing, and what to do about it."""
