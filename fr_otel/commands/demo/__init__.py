"""`fr-otel demo`: a real job that goes wrong twice, and what fr-otel makes of it."""
